//! Metrics for Prometheus.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use ringmail::{Engine, Net, Stats};

use crate::repository::Repository;

/// An engine's metrics and those of its nets, for a [`Registry`](prometheus_client::registry::Registry). It needs no server.
///
/// ```
/// use ringmail_serve::EngineMetrics;
/// use ringmail_serve::prometheus_client::{encoding::text::encode, registry::Registry};
///
/// let engine = ringmail::Engine::builder().build()?;
/// let net = engine.load(ringmail::Graph::from_bytes(r#"op { type: "Relu" input: "x" output: "y" }"#)?).wait()?;
/// let mut registry = Registry::default();
/// registry.register_collector(Box::new(EngineMetrics::new(&engine, move || vec![("relu".into(), net.clone())])));
///
/// let mut page = String::new();
/// encode(&mut page, &registry)?;
/// assert!(page.contains(r#"ringmail_runs_total{model="relu",outcome="succeeded"} 0"#));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct EngineMetrics {
    engine: Engine,
    nets: Box<dyn Fn() -> Vec<(String, Net)> + Send + Sync>,
}

/// What a server knows beyond its engine.
pub(crate) struct ServerMetrics {
    pub repository: Arc<Repository>,
    /// By protocol and HTTP status.
    pub responses: Arc<parking_lot::Mutex<BTreeMap<(&'static str, u16), u64>>>,
}

type Labels<'a> = Vec<(&'a str, &'a str)>;

/// Writes one metric, with a series for each of the rows.
fn family<'a, T>(
    encoder: &mut DescriptorEncoder<'_>,
    (name, help, kind): (&str, &str, MetricType),
    rows: impl IntoIterator<Item = (Labels<'a>, T)>,
    write: impl Fn(MetricEncoder<'_>, T) -> fmt::Result,
) -> fmt::Result {
    let mut metric = encoder.encode_descriptor(name, help, None, kind)?;
    rows.into_iter().try_for_each(|(labels, value)| write(metric.encode_family(&labels)?, value))
}

fn counter(mut encoder: MetricEncoder<'_>, count: u64) -> fmt::Result {
    encoder.encode_counter::<NoLabelSet, _, u64>(&count, None)
}

fn gauge(mut encoder: MetricEncoder<'_>, value: usize) -> fmt::Result {
    encoder.encode_gauge(&(value as i64))
}

fn latencies(mut encoder: MetricEncoder<'_>, stats: Stats) -> fmt::Result {
    // The engine's buckets are running totals, and the encoder adds them up itself.
    let totals = stats.latency_buckets().map(|(bound, total)| (bound.as_secs_f64(), total));
    let (mut buckets, mut count) = (Vec::new(), 0);
    for (bound, total) in totals.chain([(f64::INFINITY, stats.succeeded())]) {
        buckets.push((bound, total.saturating_sub(count)));
        count = count.max(total);
    }
    encoder.encode_histogram::<NoLabelSet>(stats.latency_sum().as_secs_f64(), count, &buckets, None)
}

impl EngineMetrics {
    /// `nets` is called at each scrape, and names the nets to report.
    pub fn new(engine: &Engine, nets: impl Fn() -> Vec<(String, Net)> + Send + Sync + 'static) -> EngineMetrics {
        EngineMetrics { engine: engine.clone(), nets: Box::new(nets) }
    }
}

impl Collector for EngineMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (out, engine, nets) = (&mut encoder, &self.engine, (self.nets)());
        gauge(
            out.encode_descriptor("ringmail_runs_in_flight", "Runs under way.", None, Gauge)?,
            engine.runs_in_flight(),
        )?;
        gauge(out.encode_descriptor("ringmail_runs_queued", "Runs that wait.", None, Gauge)?, engine.runs_queued())?;
        let devices: Vec<_> =
            engine.devices().iter().map(|info| (info.device().to_string(), info.is_healthy())).collect();
        let rows = devices.iter().map(|(name, is_healthy)| (vec![("device", &**name)], usize::from(*is_healthy)));
        family(out, ("ringmail_device_healthy", "Whether a device works.", Gauge), rows, gauge)?;

        let rows = nets.iter().flat_map(|(name, net)| {
            let stats = net.stats();
            let outcomes = [
                ("succeeded", stats.succeeded()),
                ("failed", stats.failed()),
                ("cancelled", stats.cancelled()),
                ("timed_out", stats.timed_out()),
                ("rejected", stats.rejected()),
            ];
            outcomes.map(|(outcome, count)| (vec![("model", &**name), ("outcome", outcome)], count))
        });
        family(out, ("ringmail_runs", "Runs that have ended.", Counter), rows, counter)?;
        let each = || nets.iter().map(|(name, net)| (vec![("model", &**name)], net));
        let seconds = ("ringmail_run_seconds", "How long the runs that succeeded took.", Histogram);
        family(out, seconds, each(), |out, net| latencies(out, net.stats()))?;
        let pages = ("ringmail_page_bytes", "Memory that holds sessions' keys and values.", Gauge);
        family(out, pages, each(), |out, net| gauge(out, net.page_bytes()))
    }
}

impl Collector for ServerMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (out, entries) = (&mut encoder, self.repository.entries());
        let responses = self.responses.lock().clone();
        let responses: Vec<_> =
            responses.iter().map(|((api, status), count)| (*api, status.to_string(), *count)).collect();
        let rows = responses.iter().map(|(api, status, count)| (vec![("api", *api), ("status", &**status)], *count));
        family(out, ("ringmail_responses", "Responses, by their HTTP status.", Counter), rows, counter)?;

        let rows = entries.iter().flat_map(|entry| {
            let counts = *entry.counts.lock();
            [("succeeded", counts.succeeded.count), ("failed", counts.failed.count), ("refused", counts.refused)]
                .map(|(outcome, count)| (vec![("model", &*entry.name), ("outcome", outcome)], count))
        });
        family(out, ("ringmail_requests", "Requests for a model that have ended.", Counter), rows, counter)?;
        let rows = entries.iter().flat_map(|entry| {
            let usage = entry.counts.lock().usage;
            [("prompt", usage.prompt_tokens), ("new", usage.new_tokens)]
                .map(|(kind, count)| (vec![("model", &*entry.name), ("kind", kind)], count as u64))
        });
        family(out, ("ringmail_tokens", "Tokens that were read and written.", Counter), rows, counter)?;

        let each = || entries.iter().map(|entry| (vec![("model", &*entry.name)], entry));
        let seconds = ("ringmail_request_seconds", "How long the requests that succeeded took.", Histogram);
        family(out, seconds, each(), |out, entry| entry.latency.encode(out))?;
        let in_flight = ("ringmail_requests_in_flight", "Requests that wait or run.", Gauge);
        family(out, in_flight, each(), |out, entry| gauge(out, entry.requests_in_flight()))?;
        family(out, ("ringmail_sequences", "Open sequences.", Gauge), each(), |out, entry| {
            gauge(out, entry.sequences.count())
        })
    }
}

impl fmt::Debug for EngineMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EngineMetrics").field("engine", &self.engine).finish_non_exhaustive()
    }
}

impl fmt::Debug for ServerMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerMetrics").finish_non_exhaustive()
    }
}
