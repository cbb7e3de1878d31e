//! Keeps a net's binding in step with its workspace.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use ringmail_devices::{Failure, Fence};
use ringmail_graph::Plan;
use ringmail_ops::{Host, SerialHost};
use tokio::sync::oneshot;

use super::binding::Binding;
use super::entry::{Entry, Table};
use super::gpus::{Gpus, list_paging_sources, list_sources};
use super::loaded_plan::{LoadedPlan, PlanSettings};
use super::workspace::Workspace;
use crate::control::shut_down;
use crate::services::Services;

struct Cache {
    /// The plan of the latest binding.
    latest: Arc<LoadedPlan>,
    /// The binding for the workspace at `generation`, unless each run makes its own.
    binding: Option<Arc<Binding>>,
    generation: u64,
    /// A binding made for a swap that is about to be published.
    prepared: Option<Arc<Binding>>,
}

impl Cache {
    /// Makes a binding the current one. What it displaces holds users' values, so it must be dropped outside the lock.
    fn install(&mut self, binding: Arc<Binding>) -> impl Sized + use<> {
        let old_plan = std::mem::replace(&mut self.latest, binding.loaded().clone());
        let of_old_plan = (!Arc::ptr_eq(&old_plan, &self.latest)).then(|| old_plan.keep_only(None));
        let frames = self.latest.keep_only(Some(binding.id()));
        let old = std::mem::replace(&mut self.binding, (!self.latest.binds_for_each_run()).then_some(binding));
        (old, frames, of_old_plan, old_plan)
    }
}

/// One net's current binding, and the means to make the next.
pub struct Bindings {
    services: Arc<Services>,
    gpus: Arc<dyn Gpus>,
    first_plan: Arc<Plan>,
    settings: Arc<PlanSettings>,
    workspace: Arc<Workspace>,
    cache: CachePadded<Mutex<Cache>>,
    /// Whether the cache has ever had a binding. Until it has, a publisher need not take its lock.
    has_cached: AtomicBool,
    /// Lets go of what else the net holds of the workspace.
    on_outdated: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Bindings {
    pub(crate) async fn new(
        services: Arc<Services>,
        gpus: Arc<dyn Gpus>,
        plan: Arc<Plan>,
        settings: PlanSettings,
        workspace: Arc<Workspace>,
    ) -> Result<Arc<Bindings>, Failure> {
        let settings = Arc::new(settings);
        let (first_plan, engine, given) = (plan.clone(), services.clone(), settings.clone());
        let latest = services.on_worker(move |_| LoadedPlan::new(plan, engine.config(), &given)).await?;
        compile(&services, &*gpus, latest.plan()).await?;
        let cache = Mutex::new(Cache { latest, binding: None, generation: 0, prepared: None }).into();
        Ok(Arc::new(Bindings {
            services,
            gpus,
            first_plan,
            settings,
            workspace,
            cache,
            has_cached: false.into(),
            on_outdated: OnceLock::new(),
        }))
    }

    /// The plan that the net was loaded with. Its inputs, outputs, state and parts are those of any later one, but its
    /// steps and slots may not be.
    #[inline]
    pub(crate) fn first_plan(&self) -> &Arc<Plan> {
        &self.first_plan
    }

    /// The plan of the latest binding.
    pub(crate) fn latest(&self) -> Arc<LoadedPlan> {
        self.cache.lock().latest.clone()
    }

    #[inline]
    pub(crate) fn workspace(&self) -> &Arc<Workspace> {
        &self.workspace
    }

    /// How many sessions and runs have the current binding.
    pub(crate) fn holders(&self) -> usize {
        self.cache.lock().binding.as_ref().map_or(0, |binding| Arc::strong_count(binding) - 1)
    }

    /// Has `let_go` called whenever the workspace has replaced a version.
    pub(crate) fn on_outdated(&self, let_go: impl Fn() + Send + Sync + 'static) {
        self.on_outdated.get_or_init(|| Box::new(let_go));
    }

    /// Stops holding versions that the workspace has replaced, which an idle net would otherwise keep in memory.
    pub(super) fn let_go_of_outdated(&self) {
        if let Some(let_go) = self.on_outdated.get() {
            let_go();
        }
        if !self.has_cached.load(Relaxed) {
            return;
        }
        let mut cache = self.cache.lock();
        let Some(old) = cache.binding.clone() else { return };
        let (current, _) = self.snapshot(&self.workspace);
        let prepared = cache.prepared.take_if(|prepared| prepared.is_of(&current));
        let rest = prepared.or_else(|| old.without_outdated(self.services.new_id(), &current).map(Arc::new));
        let Some(rest) = rest.filter(|rest| rest.id() != old.id()) else { return };
        // The cache's generation stays behind, so no run takes this without a look at it.
        let displaced = cache.install(rest);
        drop(cache);
        drop((old, displaced));
    }

    fn snapshot(&self, workspace: &Workspace) -> (Vec<Arc<Entry>>, u64) {
        workspace.snapshot(self.first_plan.state_reads.iter().map(|read| &*read.port.name))
    }

    /// The binding for the workspace as it is now, if that takes no waiting.
    #[inline(always)]
    pub(crate) fn at_hand(&self) -> Option<Arc<Binding>> {
        let cache = self.cache.lock();
        if let Some(binding) = &cache.binding {
            return (cache.generation == self.workspace.generation()).then(|| binding.clone());
        }
        let latest = cache.latest.binds_for_each_run().then(|| cache.latest.clone())?;
        drop(cache);
        self.make_now(latest)
    }

    #[inline(never)]
    fn make_now(&self, loaded: Arc<LoadedPlan>) -> Option<Arc<Binding>> {
        let (entries, _) = self.snapshot(&self.workspace);
        let binding = Binding::is_quick(loaded.plan(), &entries).then(|| self.make_quick(loaded, entries).ok())??;
        (binding.plan().bound.is_empty() || binding.missing_from_gpus().is_empty()).then_some(binding)
    }

    fn make_quick(&self, loaded: Arc<LoadedPlan>, entries: Vec<Arc<Entry>>) -> Result<Arc<Binding>, Failure> {
        let host = SerialHost::new(self.services.memory().clone(), 0, Duration::ZERO);
        Binding::new(self.services.new_id(), loaded, entries, None, &host).map(Arc::new)
    }

    /// The binding for the workspace as it is now.
    pub async fn current(&self) -> Result<Arc<Binding>, Failure> {
        match self.at_hand() {
            Some(binding) => Ok(binding),
            // Boxed, as every run's future would otherwise have room for it.
            None => Box::pin(self.renew()).await,
        }
    }

    async fn renew(&self) -> Result<Arc<Binding>, Failure> {
        let (entries, generation) = self.snapshot(&self.workspace);
        let binding = self.binding_of(entries).await?;
        if !binding.loaded().binds_for_each_run() {
            self.has_cached.store(true, Relaxed);
        }
        let mut cache = self.cache.lock();
        let displaced = (generation > cache.generation).then(|| {
            cache.generation = generation;
            (cache.install(binding.clone()), cache.prepared.take_if(|prepared| prepared.id() <= binding.id()))
        });
        drop(cache);
        drop(displaced);
        if generation != self.workspace.generation() {
            self.let_go_of_outdated();
        }
        Ok(binding)
    }

    /// Packs and uploads the weights of a swap before it is published, so that no run waits for that.
    pub(super) async fn prepare_for(&self, changes: &Table) -> Result<(), Failure> {
        if self.latest().plan().folded.is_empty() && self.first_plan.bound.is_empty() {
            return Ok(());
        }
        let (mut entries, _) = self.snapshot(&self.workspace);
        for (entry, read) in entries.iter_mut().zip(&self.first_plan.state_reads) {
            if let Some(new) = changes.get(&read.port.name) {
                *entry = new.clone();
            }
        }
        let binding = self.host_binding_of(entries).await?;
        self.try_upload(&binding).await;
        let _outdated = self.cache.lock().prepared.replace(binding);
        Ok(())
    }

    /// The binding for a copy of the workspace.
    pub(crate) async fn binding_for(&self, copy: &Workspace) -> Result<Arc<Binding>, Failure> {
        self.host_binding_of(self.snapshot(copy).0).await
    }

    /// Makes the first binding, so that no run waits for that.
    pub(crate) async fn bind_at_load(&self) -> Result<(), Failure> {
        if self.first_plan.bound.is_empty() {
            return self.current().await.map(drop);
        }
        self.start_from(self.binding_for(&self.workspace).await?);
        // As in `try_upload`.
        let _ = self.current().await;
        Ok(())
    }

    /// Lets the first binding take over what it can of one that was made for a copy.
    pub(crate) fn start_from(&self, binding: Arc<Binding>) {
        if !binding.plan().folded.is_empty() {
            self.cache.lock().prepared = Some(binding);
        }
    }

    /// Drops what was packed for a swap that has come to nothing.
    pub(super) fn forget_prepared(&self) {
        let _unused = self.cache.lock().prepared.take();
    }

    /// The binding for these versions of the plan's state reads.
    pub async fn binding_of(&self, entries: Vec<Arc<Entry>>) -> Result<Arc<Binding>, Failure> {
        let binding = self.host_binding_of(entries).await?;
        self.upload(&binding).await.map(|()| binding)
    }

    async fn upload(&self, binding: &Binding) -> Result<(), Failure> {
        let uploads = binding.missing_from_gpus().into_iter().map(|(gpu, weights)| self.gpus.upload(gpu, weights));
        completion_of(uploads.collect()).await
    }

    /// A failure is left for the next run to meet, or not: the old weights of a swap, or another net's, may be gone by then.
    async fn try_upload(&self, binding: &Binding) {
        let _ = self.upload(binding).await;
    }

    /// As `binding_of`, with nothing copied to GPUs. The net is planned again if its plan does not suit the versions.
    async fn host_binding_of(&self, entries: Vec<Arc<Entry>>) -> Result<Arc<Binding>, Failure> {
        let (known, latest) = {
            let cache = self.cache.lock();
            ([cache.prepared.clone(), cache.binding.clone()], cache.latest.clone())
        };
        if let Some(same) = known.iter().flatten().find(|binding| binding.is_of(&entries)) {
            return Ok(same.clone());
        }
        let old = known.into_iter().flatten().next();
        let loaded = old.as_ref().map_or(latest, |old| old.loaded().clone());
        if Binding::is_quick(loaded.plan(), &entries) {
            return self.make_quick(loaded, entries);
        }
        let id = self.services.new_id();
        for (read, entry) in self.first_plan.state_reads.iter().zip(&entries) {
            entry.fetch_from_worker(&read.port.name).await?;
        }
        let (services, settings, first_choice) = (self.services.clone(), self.settings.clone(), loaded.plan().clone());
        let build = move |host: &dyn Host| {
            let revised = loaded.plan().revised(|read| entries[read].nearest());
            let loaded = revised.map_or(loaded, |plan| LoadedPlan::new(Arc::new(plan), services.config(), &settings));
            Binding::new(id, loaded, entries, old.as_deref(), host).map(Arc::new)
        };
        let binding = self.services.on_worker(build).await??;
        if !Arc::ptr_eq(binding.loaded().plan(), &first_choice) {
            compile(&self.services, &*self.gpus, binding.loaded().plan()).await?;
        }
        Ok(binding)
    }
}

/// Has each real GPU compile a plan's kernels. One that does not compile fails the runs that need it.
async fn compile(services: &Arc<Services>, gpus: &dyn Gpus, plan: &Arc<Plan>) -> Result<(), Failure> {
    if plan.program.cpu_only || !gpus.are_real() {
        return Ok(());
    }
    let (program, kernels) = (plan.program.clone(), services.config().registry.gpu_kernels().clone());
    let may_page = !plan.paged_on_gpus.is_empty();
    let list = move |_: &dyn Host| {
        let mut sources = BTreeMap::new();
        list_sources(&program, &kernels, &mut sources);
        if may_page {
            list_paging_sources(&kernels, &mut sources);
        }
        sources
    };
    let sources = services.on_worker(list).await?;
    completion_of(sources.into_iter().map(|(gpu, sources)| gpus.compile(gpu, sources)).collect()).await
}

/// Waits for fences that an actor will complete, unless the engine stops first.
async fn completion_of(fences: Vec<Fence>) -> Result<(), Failure> {
    for fence in fences {
        let (sender, outcome) = oneshot::channel();
        fence.then(move |outcome| drop(sender.send(outcome.clone())));
        // Only the actor then has the fence, so dropping it there ends the wait.
        drop(fence);
        outcome.await.map_err(|_| shut_down())?.map_err(Arc::unwrap_or_clone)?;
    }
    Ok(())
}
