//! Shuffles, reductions, scans, sorts and selections of warps and blocks, in each kind of group.

use std::cmp::Ordering;

use fastrand::Rng;
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, add};

/// The map x ↦ a·x + b. Composing two is associative, and not commutative.
#[derive(Clone, Copy, Merge)]
struct Affine {
    a: Val<u64>,
    b: Val<u16>,
}

impl Affine {
    fn of(seed: impl IntoVal<u32>) -> Self {
        let seed = seed.into_val();
        Self {
            a: seed.cast::<u64>() * 0x2_0000_0006 + 3,
            b: (seed * 77 + 5).cast(),
        }
    }

    fn identity() -> Self {
        Self {
            a: 1.into(),
            b: 0.into(),
        }
    }

    fn then(self, next: Self) -> Self {
        Self {
            a: self.a * next.a,
            b: self.b * next.a.cast::<u16>() + next.b,
        }
    }

    fn hash(self) -> Val<u64> {
        self.a * 65_537 + self.b.cast::<u64>()
    }

    /// With constants, the same code is the host's reference.
    fn of_all(seeds: impl IntoIterator<Item = u32>) -> u64 {
        let all = seeds
            .into_iter()
            .map(Self::of)
            .fold(Self::identity(), Self::then);
        all.hash().constant().expect("all are constants")
    }
}

/// Checks the numbers that `body` gives each thread of `blocks` blocks, which are one cluster.
fn check(
    device: &Device,
    [blocks, threads]: [u32; 2],
    body: impl FnOnce(Val<u32>) -> Vec<Val<u64>>,
    expected: impl Fn(u32) -> Vec<u64>,
) -> Outcome {
    let program = trace(
        "collective",
        device.target(),
        &["out"],
        |(out,): (Out<u64, 2>,)| {
            set_block([threads]);
            set_cluster(blocks);
            set_grid([blocks]);
            let t = block_index() * threads + thread_index();
            (0u32..)
                .zip(body(t))
                .for_each(|(index, number)| out.store((t, index), number));
        },
    )?;
    let stream = device.stream()?;
    let count = expected(0).len();
    let mut out = stream.alloc([(blocks * threads) as usize, count])?;
    device.compile(program)?.launch(&stream, &mut out)?;
    for (t, got) in (0..).zip(stream.download(&out)?.chunks(count)) {
        assert_eq!(got, expected(t), "in thread {t} of {blocks} × {threads}");
    }
    Ok(())
}

fn hashes(reduced: Affine, scan: Scan<Affine>) -> Vec<Val<u64>> {
    [reduced, scan.total, scan.exclusive, scan.inclusive]
        .map(Affine::hash)
        .into()
}

/// What [`hashes`] should be for thread `t` of a group.
fn expected_hashes(group: &[u32], t: u32) -> Vec<u64> {
    let up_to = |end: u32| Affine::of_all(group.iter().copied().filter(|&other| other < end));
    [u32::MAX, u32::MAX, t, t + 1].map(up_to).into()
}

fn mask(lanes: impl IntoIterator<Item = u32>) -> u64 {
    lanes.into_iter().map(|lane| 1 << lane).sum()
}

fn groups_of_lanes_shuffle_vote_reduce_and_scan(device: &Device) -> Outcome {
    for (width, is_independent) in [(1, false), (4, false), (8, true), (32, false)] {
        let is_active = |t: u32| !is_independent || t / width % 3 != 1;
        let work = |warp: Warp, t: Val<u32>| {
            let own = Affine::of(t);
            let small = [
                warp.shuffle(t, 5),
                warp.shuffle_up(t, 2),
                warp.shuffle_down(t, 1),
                warp.shuffle_xor(t, 3),
                warp.ballot((t % 3).eq(0)),
                warp.match_any((t % 3).cast::<f16>()),
                warp.any(t.eq(41)).cast(),
                warp.all(t.ne(41)).cast(),
                warp.commutative().reduce(t, |a, b| a + b),
            ];
            let large = hashes(
                warp.reduce(own, Affine::then),
                warp.scan(own, Affine::identity(), Affine::then),
            );
            [small.map(Val::cast).into(), large].concat()
        };
        let body = |t: Val<u32>| match is_independent {
            true => branch((t / width % 3).ne(1), |is_active| match is_active {
                true => work(Warp::split(width).independent(), t),
                false => vec![0.into(); 13],
            }),
            false => work(Warp::split(width), t),
        };
        check(device, [1, 64], body, |t| {
            let first = t / width * width;
            let group = Vec::from_iter(first..first + width);
            let or_own = |source: u32| if group.contains(&source) { source } else { t }.into();
            let alike = |residue| mask((0..width).filter(|lane| (first + lane) % 3 == residue));
            let small = vec![
                or_own(first + 5 % width),
                or_own(t.wrapping_sub(2 % width)),
                or_own(t + 1 % width),
                or_own(t ^ (3 % width)),
                alike(0),
                alike(t % 3),
                group.contains(&41).into(),
                (!group.contains(&41)).into(),
                group.iter().sum::<u32>().into(),
            ];
            if is_active(t) {
                [small, expected_hashes(&group, t)].concat()
            } else {
                vec![0; 13]
            }
        })?;
    }
    Ok(())
}

fn lanes_that_match_reduce_and_scan_under_their_mask(device: &Device) -> Outcome {
    // The last warp is all one kind.
    let kind = |t: Val<u32>| t.lt(64).select(t * t % 11, 0);
    let body = |t: Val<u32>| {
        let peers = Warp::masked(kind(t).match_any());
        let own = Affine::of(t);
        hashes(
            peers.reduce(own, Affine::then),
            peers.scan(own, Affine::identity(), Affine::then),
        )
    };
    check(device, [1, 96], body, |t| {
        let kind = |t: u32| (t / 32, kind(t.into()).constant());
        expected_hashes(
            &Vec::from_iter((0..96).filter(|&other| kind(other) == kind(t))),
            t,
        )
    })
}

/// The groups of a block of so many threads.
#[derive(Clone, Copy, Debug)]
enum Groups {
    Split(u32, u32),
    Interleaved(u32, u32),
}

use Groups::{Interleaved, Split};

impl Groups {
    fn block_size(self) -> u32 {
        let (Split(threads, _) | Interleaved(threads, _)) = self;
        threads
    }

    fn count(self) -> u32 {
        match self {
            Split(all, threads) => all / threads,
            Interleaved(_, groups) => groups,
        }
    }

    fn block(self) -> Block {
        match self {
            Split(_, threads) => Block::split(threads),
            Interleaved(_, groups) => Block::interleaved(groups),
        }
    }

    /// The threads of so many blocks that are in the group of thread `t`.
    fn around(self, t: u32, blocks: u32) -> Vec<u32> {
        let group = |t: u32| match self {
            Split(all, threads) => t % all / threads,
            Interleaved(_, groups) => t % groups,
        };
        (0..blocks * self.block_size())
            .filter(|&other| group(other) == group(t))
            .collect()
    }
}

fn reduce_and_scan(device: &Device, groups: Groups, blocks: u32) -> Outcome {
    let body = |t: Val<u32>| {
        let block = groups.block().across_cluster();
        let own = Affine::of(t);
        let items = block.scan_items(
            &[0, 1, 2].map(|item| Affine::of(t * 3 + item)),
            Affine::identity(),
            Affine::then,
        );
        let of_warp =
            [0, 1, 2].map(|shift| block.warp().reduce(Affine::of(t + shift), Affine::then));
        let each = block.reduce_warps_each(&of_warp, Affine::then);
        let more = [
            items.exclusive[1].hash(),
            items.inclusive[2].hash(),
            items.total.hash(),
            block.commutative().reduce(t, |a, b| a + b).cast(),
            block.any(t.eq(9)).cast(),
            block.all(t.ne(9)).cast(),
            block.thread().cast(),
            each[0].hash(),
            each[2].hash(),
        ];
        [
            hashes(
                block.reduce(own, Affine::then),
                block.scan(own, Affine::identity(), Affine::then),
            ),
            more.into(),
        ]
        .concat()
    };
    check(device, [blocks, groups.block_size()], body, |t| {
        let group = groups.around(t, blocks);
        let items = group.iter().flat_map(|t| t * 3..t * 3 + 3);
        let up_to = |end: u32| Affine::of_all(items.clone().filter(|&item| item < end));
        let more = vec![
            up_to(t * 3 + 1),
            up_to(t * 3 + 3),
            up_to(u32::MAX),
            group.iter().sum::<u32>().into(),
            group.contains(&9).into(),
            (!group.contains(&9)).into(),
            group.iter().filter(|&&other| other < t).count() as u64,
            Affine::of_all(group.iter().copied()),
            Affine::of_all(group.iter().map(|t| t + 2)),
        ];
        [expected_hashes(&group, t), more].concat()
    })
}

fn groups_of_a_block_reduce_and_scan_in_order(device: &Device) -> Outcome {
    let all = [
        Split(16, 16),
        Split(64, 8),
        Split(192, 96),
        Split(320, 320),
        Interleaved(192, 4),
        Interleaved(192, 64),
    ];
    all.into_iter()
        .try_for_each(|groups| reduce_and_scan(device, groups, 1))
}

fn groups_can_span_a_cluster(device: &Device) -> Outcome {
    let all = [
        (Split(96, 96), 2),
        (Split(32, 2), 4),
        (Interleaved(64, 8), 3),
    ];
    all.into_iter()
        .try_for_each(|(groups, blocks)| reduce_and_scan(device, groups, blocks))
}

fn calls_in_a_loop_and_in_a_row_share_their_memory(device: &Device) -> Outcome {
    let body = |t: Val<u32>| {
        let block = Block::whole();
        let value = Var::new(t);
        let step =
            || value.set((block.scan(value.get(), 0.into(), |a, b| a + b).inclusive + 1) % 1000);
        step();
        let spare = spare_shared_bytes();
        (0..4).for_each(|_| step());
        range(0u32, 5).for_each(|_| step());
        assert_eq!(spare_shared_bytes(), spare);
        vec![value.get().cast()]
    };
    let step = |values: Vec<u64>| {
        Vec::from_iter((1..=128).map(|end| (values[..end].iter().sum::<u64>() + 1) % 1000))
    };
    let last = (0..10).fold(Vec::from_iter(0..128), |values, _| step(values));
    check(device, [1, 128], body, |t| vec![last[t as usize]])
}

/// Random bits, many of which are equal or at the edges of their type.
fn keys<T: Element>(count: usize, rng: &mut Rng) -> Vec<T> {
    let edges = [
        0.0,
        -0.0,
        f64::NAN,
        f64::INFINITY,
        f64::NEG_INFINITY,
        1.0,
        -1.0,
    ];
    let key = |_| match rng.usize(..20) {
        edge if edge < edges.len() => T::nearest(edges[edge]),
        7 => T::from_raw_bits(u64::MAX),
        8 => T::from_raw_bits(
            SortOrder::Descending
                .last(T::TYPE)
                .to_bits()
                .constant()
                .expect("a constant"),
        ),
        _ => T::from_raw_bits(rng.u64(..)),
    };
    (0..count).map(key).collect()
}

/// PyTorch's order.
fn compare<T: Element>(order: SortOrder, a: T, b: T) -> Ordering {
    let [x, y] = [a, b].map(T::widen);
    let ascending = match T::TYPE.is_float() {
        true => x.partial_cmp(&y).unwrap_or(x.is_nan().cmp(&y.is_nan())),
        false => a.to_constant().integer().cmp(&b.to_constant().integer()),
    };
    if order == SortOrder::Ascending {
        ascending
    } else {
        ascending.reverse()
    }
}

fn stable_order<T: Copy>(keys: &[T], compare: impl Fn(T, T) -> Ordering) -> Vec<u32> {
    let mut sources = Vec::from_iter(0..keys.len() as u32);
    sources.sort_by(|&a, &b| compare(keys[a as usize], keys[b as usize]));
    sources
}

/// Each group sorts one row.
#[kernel]
fn sort<T: Element>(
    keys: InOut<T, 2>,
    sources: Out<u32, 2>,
    #[constant] groups: Groups,
    #[constant] items: u32,
    #[constant] sort: &dyn Fn(Block) -> RadixSort,
) {
    set_block([groups.block_size()]);
    set_grid([1]);
    let block = groups.block();
    let places = block.places(items);
    let own = Vec::from_iter(places.iter().map(|&place| keys[(block.group(), place)]));
    let sorted = sort(block).keys(&own);
    let (_, moved) = sort(block).pairs(&own, &places);
    for (item, place) in unroll(places.into_iter().enumerate()) {
        keys[(block.group(), place)] = sorted[item];
        sources[(block.group(), place)] = moved[item];
    }
}

fn check_sort<T: Element>(
    device: &Device,
    groups: Groups,
    items: u32,
    sorter: &dyn Fn(Block) -> RadixSort,
    compare: &dyn Fn(T, T) -> Ordering,
) -> Outcome {
    let stream = device.stream()?;
    let shape =
        [groups.count(), groups.block_size() / groups.count() * items].map(|side| side as usize);
    let given = keys::<T>(shape[0] * shape[1], &mut Rng::with_seed(items.into()));
    let mut keys = stream.upload(&given, shape)?;
    let mut sources = stream.alloc(shape)?;
    sort::compile::<T>(device, groups, items, sorter)?.launch(&stream, &mut keys, &mut sources)?;
    let rows = given.chunks(shape[1]);
    let expected = Vec::from_iter(rows.flat_map(|row| {
        stable_order(row, compare)
            .into_iter()
            .map(|source| (row[source as usize].to_constant(), source))
    }));
    let got = stream
        .download(&keys)?
        .into_iter()
        .map(T::to_constant)
        .zip(stream.download(&sources)?);
    assert_eq!(Vec::from_iter(got), expected, "{} in {groups:?}", T::TYPE);
    Ok(())
}

fn sorts_as_pytorch<T: Element>(device: &Device, groups: Groups, items: u32) -> Outcome {
    for order in [SortOrder::Ascending, SortOrder::Descending] {
        let last = T::from_raw_bits(
            order
                .last(T::TYPE)
                .to_bits()
                .constant()
                .expect("a constant"),
        );
        assert!(
            keys::<T>(500, &mut Rng::with_seed(1))
                .into_iter()
                .all(|key| compare(order, key, last).is_le())
        );
        check_sort::<T>(
            device,
            groups,
            items,
            &|block| RadixSort::new(block, order),
            &|a, b| compare(order, a, b),
        )?;
    }
    Ok(())
}

fn every_type_sorts_stably_with_nan_greatest_and_zeros_equal(device: &Device) -> Outcome {
    macro_rules! each {
        ($($ty:ty),*) => { $(sorts_as_pytorch::<$ty>(device, Split(64, 64), 3)?;)* };
    }
    each!(
        u8, u16, u32, u64, i8, i16, i32, i64, e4m3, e5m2, f16, bf16, f32, f64
    );
    Ok(())
}

fn every_kind_of_group_sorts(device: &Device) -> Outcome {
    let by_digits = [
        (Split(320, 320), 2),
        (Split(64, 32), 5),
        (Split(32, 4), 9),
        (Split(192, 96), 2),
        (Interleaved(128, 4), 3),
    ];
    let by_comparing = [
        (Split(96, 96), 1),
        (Split(64, 32), 2),
        (Split(32, 1), 3),
        (Interleaved(64, 8), 1),
    ];
    by_digits
        .into_iter()
        .chain(by_comparing)
        .try_for_each(|(groups, items)| sorts_as_pytorch::<f32>(device, groups, items))
}

fn a_sort_can_look_at_some_bits_only(device: &Device) -> Outcome {
    for (items, bits) in [(4, 3..14), (4, 9..9), (1, 30..45)] {
        let field = |key: u64| key >> bits.start & ((1 << bits.len()) - 1);
        let sorter = |block| RadixSort::new(block, SortOrder::Descending).bits(bits.clone());
        check_sort::<u64>(device, Split(64, 64), items, &sorter, &|a, b| {
            field(b).cmp(&field(a))
        })?;
    }
    Ok(())
}

fn a_rank_step_gives_each_digits_bin(device: &Device) -> Outcome {
    let digit = |place: Val<u32>| place * place % 37 % 16;
    let digits = Vec::from_iter((0..128).filter_map(|place| digit(place.into()).constant()));
    let below = |digit: u32| digits.iter().filter(|&&other| other < digit).count() as u64;
    let body = |_| {
        let block = Block::whole();
        let Ranks { bins, .. } =
            block.rank(&Vec::from_iter(block.places(2).into_iter().map(digit)), 4);
        [bins[0].digit, bins[0].start, bins[0].count]
            .map(Val::cast)
            .into()
    };
    check(device, [1, 64], body, |t| {
        vec![t.into(), below(t), below(t + 1) - below(t)]
    })
}

/// The groups of one cluster each select from one row.
#[kernel]
fn select<T: Element>(
    keys: In<T, 2>,
    count: Val<u32>,
    sources: Out<u32, 2>,
    #[constant] order: SortOrder,
    #[constant] blocks: u32,
) {
    set_block([128]);
    set_cluster(blocks);
    set_grid([blocks]);
    let block = Block::split(64).across_cluster();
    let places = block.places(3);
    let own = Vec::from_iter(places.iter().map(|&place| keys[(block.group(), place)]));
    for ((is_taken, place), source) in
        unroll(block.select(&own, order, count).into_iter().zip(places))
    {
        if is_taken {
            sources[(block.group(), place)] = source;
        }
    }
}

fn a_selection_takes_the_first_of_an_order_and_the_earliest_of_ties(device: &Device) -> Outcome {
    fn check<T: Element>(device: &Device, order: SortOrder) -> Outcome {
        let stream = device.stream()?;
        let blocks = device.target().max_cluster().min(2);
        let len = 192 * blocks as usize;
        let given = keys::<T>(2 * len, &mut Rng::with_seed(7));
        let keys = stream.upload(&given, [2, len])?;
        for count in [0, 1, 5, 77, len - 1, len, len + 9] {
            let mut sources = stream.zeros([2, count.min(len)])?;
            select::compile::<T>(device, order, blocks)?.launch(
                &stream,
                &keys,
                count as u32,
                &mut sources,
            )?;
            let first = |row: &[T]| {
                let mut first = stable_order(row, |a, b| compare(order, a, b));
                first.truncate(count);
                first.sort_unstable();
                first
            };
            assert_eq!(
                stream.download(&sources)?,
                Vec::from_iter(given.chunks(len).flat_map(first)),
                "{count} of {}",
                T::TYPE
            );
        }
        Ok(())
    }
    check::<f32>(device, SortOrder::Descending)?;
    check::<bf16>(device, SortOrder::Ascending)?;
    check::<i64>(device, SortOrder::Ascending)?;
    check::<u8>(device, SortOrder::Descending)
}

fn groups_that_do_not_fit_are_refused() -> Outcome {
    let refusal = |body: fn()| {
        let traced = trace("mistake", Target::SM_90A, &[], |()| {
            set_block([192]);
            set_cluster(2);
            body();
        });
        traced.unwrap_err().message
    };
    assert!(refusal(|| _ = Block::split(48).any(thread_index().eq(0))).contains("groups of 48"));
    assert!(refusal(|| _ = Block::interleaved(3).thread()).contains("groups of 64"));
    assert!(refusal(|| _ = Block::split(0).thread()).contains("groups of 0"));
    assert!(refusal(|| _ = Warp::split(3)).contains("not 3"));
    assert!(
        refusal(|| _ = Block::whole().across_cluster().rank(&[thread_index()], 4))
            .contains("a cluster cannot")
    );
    assert!(
        refusal(|| _ = Block::split(8).select(&[thread_index()], SortOrder::Ascending, 1))
            .contains("whole warps")
    );
    Ok(())
}

#[kernel]
fn shuffle_among(out: Out<u32>, present: Val<u32>, members: Val<u32>) {
    set_block([WARP]);
    set_grid([1]);
    if (present >> lane_index()) % 2 == 1 {
        out[lane_index()] = Warp::masked(members).shuffle(lane_index(), 0);
    }
}

fn the_simulator_reports_a_wrong_mask() -> Outcome {
    let device = Device::checked_simulator();
    let stream = device.stream()?;
    let mut out = stream.zeros([32])?;
    let kernel = shuffle_among::compile(&device)?;
    kernel.launch(&stream, &mut out, 0b111, 0b111)?;
    let mistakes = [
        (0b011, 0b111, "needs lanes 0x00000007"),
        (0b111, 0b011, "leaves out its own lane"),
        (0b110, 0b110, "not in its mask"),
    ];
    for (present, members, expected) in mistakes {
        let error = kernel
            .launch(&stream, &mut out, present, members)
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected), "{error}");
    }
    Ok(())
}

pub fn add(suite: &mut Suite) {
    add!(
        suite.both(),
        groups_of_lanes_shuffle_vote_reduce_and_scan,
        lanes_that_match_reduce_and_scan_under_their_mask,
        groups_of_a_block_reduce_and_scan_in_order,
        calls_in_a_loop_and_in_a_row_share_their_memory,
        every_type_sorts_stably_with_nan_greatest_and_zeros_equal,
        every_kind_of_group_sorts,
        a_sort_can_look_at_some_bits_only,
        a_rank_step_gives_each_digits_bin,
    );
    add!(suite.targets(&[Target::SM_90A]), groups_can_span_a_cluster);
    add!(
        suite.targets(&[Target::SM_75, Target::SM_90A]),
        a_selection_takes_the_first_of_an_order_and_the_earliest_of_ties
    );
    add!(
        suite.host(),
        groups_that_do_not_fit_are_refused,
        the_simulator_reports_a_wrong_mask
    );
}
