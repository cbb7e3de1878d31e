//! Makes the manual's examples doctests.

macro_rules! pages {
    ($($name:ident $path:literal)*) => {$(
        #[doc = include_str!($path)]
        struct $name;
    )*};
}

pages! {
    Readme "../README.md"
    Classical "../docs/classical.md"
    Concepts "../docs/concepts.md"
    Devices "../docs/devices.md"
    Embedding "../docs/embedding.md"
    Extending "../docs/extending.md"
    Files "../docs/files.md"
    ManyGpus "../docs/many-gpus.md"
    Pipelines "../docs/pipelines.md"
    Sessions "../docs/sessions.md"
    Testing "../docs/testing.md"
    Tracing "../docs/tracing.md"
}

#[cfg(feature = "cluster")]
pages!(Cluster "../docs/cluster.md");
