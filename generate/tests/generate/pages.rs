//! Streams reserve their pages, and share those of a common start.

use std::time::Duration;

use futures_util::future::{Either, select};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::*;

/// Of the keys and the values in two layers, with two heads of 16 features. The model's context takes two.
const PAGE_BYTES: usize = 2 * 2 * 2 * 32 * 16 * 4;
const DEVICES: [Device; 2] = [Device::CPU, Device::gpu(0)];

fn with_pages(device: Device, pages: usize) -> Rig {
    Rig::with(Folder::open(DATA).unwrap(), |load| load.place(device).pages(pages * PAGE_BYTES)).unwrap()
}

fn long_prompt(last: u32) -> Vec<u32> {
    [&[5; 35][..], &[last]].concat()
}

impl Rig {
    fn pages(&self) -> usize {
        self.engine.block_on(self.engine.sleep(Duration::from_secs(1)));
        self.generator.net().page_bytes() / PAGE_BYTES
    }

    /// A stream that has given all its tokens, and those.
    fn ended(&self, prompt: &[u32], options: &Options) -> (Tokens, Vec<u32>) {
        let mut tokens = self.generator.generate(prompt, options).unwrap();
        let given = ids(&self.rest(&mut tokens));
        (tokens, given)
    }
}

#[test]
fn streams_share_a_start_within_their_scope_and_their_weights() {
    for device in DEVICES {
        let (rig, few) = (with_pages(device, 100), twelve().max_tokens(3));
        let mut streams = Vec::new();
        let mut pages_for = |options: &Options| {
            let before = rig.pages();
            streams.push(rig.ended(&long_prompt(6), options));
            assert_eq!(streams[0].1, streams[streams.len() - 1].1);
            rig.pages() - before
        };
        let (apart, scoped) = (few.clone().share_prefix(false), few.clone().prefix_scope("key"));
        assert_eq!([&apart, &few, &few, &scoped, &scoped, &apart].map(&mut pages_for), [2, 2, 1, 2, 1, 2]);
        let workspace = rig.generator.net().workspace();
        let name = &workspace.names()[0];
        workspace.swap().set(name, workspace.tensor(name).unwrap()).wait().unwrap();
        assert_eq!([&few, &few].map(&mut pages_for), [2, 1]);
        drop(streams);
        assert_eq!(rig.pages(), 0);
    }
}

#[test]
fn streams_that_start_together_read_their_common_start_once() {
    for device in DEVICES {
        let (rig, few) = (with_pages(device, 100), twelve().max_tokens(3));
        let mut streams = [2, 3, 4, 6].map(|last| rig.generator.generate(long_prompt(last), &few).unwrap());
        // The first has begun to read, and is then left alone.
        assert!(streams[0].next().now_or_never().is_none());
        let given = rig.engine.block_on(join_all(streams[1..].iter_mut().map(|it| it.try_collect::<Vec<_>>())));
        assert_eq!(rig.pages(), 1 + 4);
        for (last, given) in [3, 4, 6].into_iter().zip(given) {
            assert_eq!(given.unwrap(), rig.all(&long_prompt(last), &few.clone().share_prefix(false)));
        }
    }
}

#[test]
fn a_stream_waits_for_its_pages_or_is_refused_before_its_first_token() {
    for device in DEVICES {
        let rig = with_pages(device, 4);
        let [mut first, mut second] = [7, 8].map(|token| rig.generator.generate([token; 30], &twelve()).unwrap());
        rig.engine.block_on(first.next()).unwrap().unwrap();
        assert!(second.next().now_or_never().is_none() && rig.pages() == 1 && second.next().now_or_never().is_none());
        let mut hasty = rig.generator.generate([9], &twelve().no_wait(true)).unwrap();
        assert_fails(rig.engine.block_on(hasty.next()).unwrap(), ErrorKind::Overloaded, "pages for its 12 positions");

        // A stream that has ended gives way although it is kept, and its fork then reads again.
        assert_eq!([rig.rest(&mut first).len(), rig.rest(&mut second).len()], [11, 12]);
        let prompt = [first.history(), &[3]].concat();
        assert_eq!(rig.rest(&mut first.fork(&prompt[..], &twelve()).unwrap()), rig.all(&prompt, &twelve()));
    }
}

#[test]
fn the_budget_limits_the_context() {
    let rig = with_pages(Device::CPU, 2);
    let given = rig.all(&[4; 30], &twelve());
    assert_eq!((given.len(), given[2].end), (3, Some(End::Context)));
    assert_fails(rig.generator.generate([4; 33], &twelve()), ErrorKind::BadInput, "the budget of pages holds 32");
}

/// A chat of a few turns, some of which are dropped halfway. Gives each prompt and the tokens that it got.
async fn user(rig: &Rig, mut random: Pcg64Mcg) -> Vec<(Vec<u32>, Vec<u32>)> {
    let (mut turns, mut earlier) = (Vec::new(), None::<Tokens>);
    for _ in 0..3 {
        let mut prompt = vec![5; [1, 33, 36][random.random_range(0..3)]];
        prompt.push(random.random_range(2..5));
        let options = twelve().max_tokens(random.random_range(1..5)).chunk_len([16, 256][random.random_range(0..2)]);
        let tokens = earlier
            .take()
            .map_or_else(|| rig.generator.generate(&prompt[..], &options), |it| it.fork(&prompt[..], &options));
        let (mut tokens, patience) =
            (tokens.unwrap(), [random.random_range(0..9000), 1 << 40][random.random_range(0..2)]);
        let all = (&mut tokens).try_collect::<Vec<_>>();
        let outcome = match select(all, Box::pin(rig.engine.sleep(Duration::from_micros(patience)))).await {
            Either::Left((given, _)) => Some(ids(&given.unwrap())),
            Either::Right(_) => None,
        };
        assert!(outcome.is_some() || patience < 1 << 40, "a stream has waited for ever");
        earlier = outcome.is_some().then_some(tokens);
        turns.extend(outcome.map(|given| (prompt, given)));
    }
    turns
}

#[test]
fn under_a_tight_budget_no_stream_fails_or_waits_for_ever() {
    let (alone, mut expected) = (Rig::new(), std::collections::HashMap::new());
    for seed in 0..16 {
        let mut random = Pcg64Mcg::seed_from_u64(seed);
        let rig = with_pages(DEVICES[seed as usize % 2], random.random_range(3..9));
        let users = (0..5).map(|_| user(&rig, Pcg64Mcg::from_rng(&mut random)));
        for (prompt, given) in rig.engine.block_on(join_all(users)).concat() {
            let all =
                expected.entry(prompt).or_insert_with_key(|prompt| alone.ended(prompt, &twelve().max_tokens(4)).1);
            assert_eq!(given, all[..given.len()], "seed {seed}");
        }
        assert_eq!(rig.pages(), 0);
    }
}
