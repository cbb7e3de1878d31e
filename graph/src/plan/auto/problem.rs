//! Placement as plain numbers: times are nanoseconds, sizes are bytes, and everything is named by its index.

/// The processor that has the inputs and gets the results. It can run any job that is not fixed elsewhere.
pub const HOME: usize = 0;
/// How much more room than predicted is left for blobs that come and go, whose overlap depends on timing.
pub const HEADROOM: f64 = 1.25;

/// A device.
#[derive(Clone)]
pub struct Processor {
    /// Processors of one kind have the same costs and links.
    pub kind: usize,
    /// How many jobs it runs at once.
    pub lanes: usize,
    pub capacity: f64,
    /// Whether jobs that are not fixed may go there.
    pub is_open: bool,
}

/// The way from a processor of one kind to another processor.
#[derive(Clone, Copy, Default)]
pub struct Link {
    /// The time for any news to cross, during which the link is free for more.
    pub latency: f64,
    /// The time for which any copy holds the link, apart from its size.
    pub setup: f64,
    pub time_per_byte: f64,
    /// Whether copies queue at the sender rather than at the receiver.
    pub is_pushed: bool,
}

impl Link {
    /// For how long a copy holds the link. Nothing is copied for an empty blob.
    pub fn busy_time(&self, bytes: f64) -> f64 {
        if bytes == 0.0 { 0.0 } else { self.setup + bytes * self.time_per_byte }
    }

    /// The queue that a copy joins. Each processor has two.
    pub fn queue(&self, from: usize, to: usize) -> usize {
        if self.is_pushed { 2 * from + 1 } else { 2 * to }
    }
}

#[derive(Clone, Default)]
pub struct Blob {
    /// Without one it starts at home.
    pub writer: Option<usize>,
    pub bytes: f64,
    /// Whether it stays from run to run. One with no writer is then never copied again.
    pub stays: bool,
    /// Whether it must end at home.
    pub is_result: bool,
}

#[derive(Clone, Default)]
pub struct Job {
    /// The earlier jobs that it waits for, the writers of `reads` among them.
    pub parents: Vec<usize>,
    /// Each blob once.
    pub reads: Vec<usize>,
    pub writes: Vec<usize>,
    /// Its time on each kind of processor. It is infinite where the job cannot run, and never zero.
    pub costs: Vec<f64>,
    pub fixed: Option<usize>,
}

impl Job {
    pub fn least_cost(&self) -> f64 {
        self.costs.iter().copied().fold(f64::INFINITY, f64::min)
    }
}

#[derive(Clone, Default)]
pub struct Problem {
    pub jobs: Vec<Job>,
    pub blobs: Vec<Blob>,
    pub processors: Vec<Processor>,
    /// By the kinds of the sender and of the receiver.
    pub links: Vec<Vec<Link>>,
}

impl Problem {
    pub fn link(&self, from: usize, to: usize) -> &Link {
        &self.links[self.processors[from].kind][self.processors[to].kind]
    }

    /// For each job, the longest path from its start to the end, where `cost` gives each job's time.
    pub fn ranks(&self, mut cost: impl FnMut(&Job) -> f64) -> Vec<f64> {
        let mut ranks = vec![0.0f64; self.jobs.len()];
        for (id, job) in self.jobs.iter().enumerate().rev() {
            ranks[id] += cost(job);
            job.parents.iter().for_each(|&parent| ranks[parent] = ranks[parent].max(ranks[id]));
        }
        ranks
    }

    /// How many jobs can run at once.
    pub fn lanes(&self) -> usize {
        self.processors.iter().map(|processor| processor.lanes).sum()
    }

    /// No schedule is shorter than the critical path, or than the work for each lane.
    pub fn lower_bound(&self) -> f64 {
        let work: f64 = self.jobs.iter().map(Job::least_cost).sum();
        self.ranks(Job::least_cost).into_iter().fold(work / self.lanes() as f64, f64::max)
    }

    /// The jobs in reverse, each waiting for its children, with no data to move.
    pub fn mirrored(&self) -> Problem {
        let bare = |job: &Job| Job { costs: job.costs.clone(), fixed: job.fixed, ..Job::default() };
        let mut jobs: Vec<Job> = self.jobs.iter().rev().map(bare).collect();
        let last = jobs.len().saturating_sub(1);
        for (id, job) in self.jobs.iter().enumerate() {
            job.parents.iter().for_each(|&parent| jobs[last - parent].parents.push(last - id));
        }
        Problem { jobs, blobs: Vec::new(), processors: self.processors.clone(), links: self.links.clone() }
    }

    /// For each job and kind, the least time from the job's end there to the end of all, were no processor ever busy.
    ///
    /// It lets a job pay for a copy that only the jobs after it gain from.
    pub fn outlook(&self) -> Vec<f64> {
        let (kinds, home) = (self.links.len(), self.processors[HOME].kind);
        let crossing = |from: usize, to: usize, bytes: f64| {
            let link = &self.links[from][to];
            if from == to { 0.0 } else { link.latency + link.busy_time(bytes) }
        };
        let mut outlook = vec![0.0f64; self.jobs.len() * kinds];
        let mut onward = vec![0.0; kinds];
        for (id, job) in self.jobs.iter().enumerate().rev() {
            let results = job.writes.iter().map(|&blob| &self.blobs[blob]).filter(|blob| blob.is_result);
            let returned: f64 = results.map(|blob| blob.bytes).sum();
            for (kind, rest) in outlook[id * kinds..][..kinds].iter_mut().enumerate() {
                *rest = rest.max(crossing(kind, home, returned));
                onward[kind] = job.costs[kind] + *rest;
            }
            let best = (0..kinds).min_by(|&one, &other| onward[one].total_cmp(&onward[other])).unwrap_or(home);
            let blobs = job.reads.iter().filter_map(|&blob| Some((self.blobs[blob].writer?, self.blobs[blob].bytes)));
            for (parent, bytes) in blobs.chain(job.parents.iter().map(|&parent| (parent, 0.0))) {
                for (kind, rest) in outlook[parent * kinds..][..kinds].iter_mut().enumerate() {
                    *rest = rest.max(onward[kind].min(crossing(kind, best, bytes) + onward[best]));
                }
            }
        }
        outlook
    }
}
