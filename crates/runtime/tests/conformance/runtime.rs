//! The runtime's own behaviour: tensors and views, launches, streams and graphs.

use std::sync::{Arc, Mutex};
use std::thread;

use rayon::prelude::*;
use warploom_runtime::{Binder, CompiledKernel, Error, Tensor, TensorView, TensorViewMut};
use warploom_testing::{Suite, add};

use crate::kit::*;
use crate::reports::{assert_fault, faulty};

pub fn add(suite: &mut Suite) {
    add!(
        suite.both(),
        tensors_keep_their_elements,
        views_reach_the_right_elements,
        an_upload_to_a_view_leaves_the_rest_alone,
        staged_copies_keep_the_order_of_the_stream,
        sparse_views_download_and_huge_ones_are_refused,
        impossible_views_are_refused,
        impossible_launches_are_refused,
        equal_kernels_compile_once,
        streams_wait_for_the_tensors_they_share,
        threads_with_streams_of_their_own_lose_no_update,
        a_thread_pool_may_replay_one_graph,
        placeholders_have_views_and_pass_only_a_dry_run,
        bytes_and_elements_are_the_same_memory,
        graphs_run_only_when_replayed,
        captures_refuse_the_host,
        graphs_report_faults_to_the_replaying_stream,
    );
    add!(
        suite.targets(&[Target::SM_75]),
        graphs_loop_and_branch_on_the_device,
        impossible_loops_and_branches_are_refused,
    );
    add!(
        suite.host(),
        a_device_logs_each_compile_and_can_refuse_a_late_one
    );
    add!(
        suite.gpu(Target::SM_75),
        devices_do_not_mix,
        dlpack_keeps_the_order_of_streams
    );
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, Error>, cause: &str) {
    let message = outcome.map(drop).expect_err(cause).to_string();
    assert!(
        message.contains(cause),
        "`{message}` does not say `{cause}`"
    );
}

fn words(bytes: Vec<u8>) -> Vec<u32> {
    bytemuck::pod_collect_to_vec(&bytes)
}

/// A kernel that takes each of 64 words, which start as their indices, `turns` steps further.
fn stepper(device: &Device, turns: u32) -> Trial {
    trace(device, [2, 32], || {
        let own = buffer(&stepped(0), |_| Vec::new()).at(index() * 4);
        store(own, slowly(load(Type::U32, own), turns));
    })
}

fn stepped(turns: u32) -> Vec<u32> {
    (0..64).map(|seed| slow(seed, turns)).collect()
}

fn tensors_keep_their_elements(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let mut tensor = stream.zeros::<i16, 2>([2, 3])?;
    assert_eq!(stream.download(&tensor)?, [0; 6]);
    stream.copy_from_host(&[1, -2, 3, -4, 5, -6], &mut tensor)?;
    assert_eq!(
        stream.download(&tensor.reshape([3, 1, 2])?)?,
        [1, -2, 3, -4, 5, -6]
    );
    assert_eq!(stream.download(&stream.zeros::<f32, 2>([0, 7])?)?, []);
    assert_refused(stream.upload(&[1u8; 5], [2, 3]), "has 6 elements, not 5");
    assert_refused(stream.alloc::<u8, 2>([usize::MAX, 2]), "too many elements");
    Ok(())
}

fn views_reach_the_right_elements(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let tensor = stream.upload(&(0..24u32).collect::<Vec<_>>(), [2, 3, 4])?;
    let view = tensor.view();
    let matrix: TensorView<u32, 2> = view.select(0, 1)?;
    let cases: [(TensorView<u32, 2>, &[u32]); 5] = [
        (matrix.slice(0, 1..)?.slice(1, 1..=2)?, &[17, 18, 21, 22]),
        (matrix.slice(1, ..2)?.t(), &[12, 16, 20, 13, 17, 21]),
        (
            view.permute([2, 0, 1])?.select(0, 3)?,
            &[3, 7, 11, 15, 19, 23],
        ),
        (
            matrix.select::<1>(1, 2)?.broadcast([2, 3])?,
            &[14, 18, 22, 14, 18, 22],
        ),
        (matrix.strided([2, 3], [1, 5])?, &[12, 17, 22, 13, 18, 23]),
    ];
    // A kernel that copies a matrix by the address, extents and strides that a launch binds.
    let gather = trace(device, [1, 32], || {
        let [from, _, columns, row_stride, column_stride, to, length, _] =
            [64, 32, 32, 64, 64, 64, 32, 64]
                .map(|bits| uniform(Type::unsigned(bits).expect("a width"), 0));
        when(thread().below(length), || {
            let [row, column] =
                [thread() / columns, thread() % columns].map(|at| at.cast(Type::U64));
            let address = from + (row * row_stride + column * column_stride) * 4;
            store(
                to.at(thread() * 4),
                load(Type::U32, Address::Global(address.0)),
            );
        });
    });
    for (view, expected) in cases {
        assert_eq!(stream.download(view)?, expected);
        let mut copy = stream.zeros::<u32, 1>([view.len()])?;
        // SAFETY: it reads the view's elements, and writes the copy's.
        unsafe {
            gather.compile(device)?.launch(
                &stream,
                Binder::default().tensor(view).tensor_mut(copy.view_mut()),
            )
        }?;
        assert_eq!(stream.download(&copy)?, expected);
    }
    Ok(())
}

fn sparse_views_download_and_huge_ones_are_refused(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let matrix = stream.upload(&(0..3000u32).collect::<Vec<_>>(), [3, 1000])?;
    assert_eq!(
        stream.download(matrix.view().select::<1>(1, 999)?)?,
        [999, 1999, 2999]
    );
    assert_eq!(
        stream.download(matrix.view().slice(1, 5..7)?.t())?,
        [5, 1005, 2005, 6, 1006, 2006]
    );
    assert_refused(
        stream.download(matrix.view().broadcast([1 << 50, 3, 1000])?),
        "no room",
    );
    Ok(())
}

fn impossible_views_are_refused(device: &Device) -> Outcome {
    let mut tensor = device.stream()?.zeros::<f32, 2>([3, 4])?;
    let view = tensor.view();
    assert_refused(view.slice(2, ..), "no axis 2");
    assert_refused(view.slice(1, 2..5), "2..5 is not within an axis of 4");
    assert_refused(view.select::<1>(0, 3), "not within an axis of 3");
    assert_refused(view.permute([1, 1]), "no order of 2 axes");
    assert_refused(view.reshape([5, 2]), "cannot become [5, 2]");
    assert_refused(view.t().reshape([12]), "is not dense");
    assert_refused(view.strided([3, 4], [5, 1]), "reaches past 12 elements");
    assert_refused(
        view.strided([2, 2], [usize::MAX, 1]),
        "reaches past 12 elements",
    );
    assert_refused(view.broadcast([2, 4]), "cannot be repeated");
    assert_refused(tensor.view_mut().strided([3, 4], [2, 1]), "overlaps itself");
    assert_refused(tensor.view_mut().strided([2], [0]), "overlaps itself");
    Ok(())
}

fn impossible_launches_are_refused(device: &Device) -> Outcome {
    let refusal = |body: fn()| trace(device, [1, 32], body).results(device);
    assert_refused(refusal(|| shared_bytes(1 << 20)), "bytes of shared memory");
    assert_refused(
        refusal(|| builder(|b| b.set_grid([1, 70_000, 1].map(Value::from)))),
        "past the limit",
    );
    assert_refused(
        refusal(|| _ = builder(|b| b.argument("unbound", Type::U32))),
        "takes 1 scalar arguments, not 0",
    );
    let picky = || {
        let n = uniform(Type::U32, 7);
        let is_even = (n % 2).is(0);
        builder(|builder| {
            let mut refusal = Message::from_iter([n.0]);
            refusal.push_str("is odd");
            builder.require(is_even.0, refusal)
        });
    };
    assert_refused(refusal(picky), "7 is odd");
    let crowded = || {
        builder(|builder| builder.config().cooperative = true);
        builder(|builder| builder.set_grid([1 << 20, 1, 1].map(Value::from)));
    };
    assert_refused(refusal(crowded), "holds at once");
    // None of AMD's GPUs has it either.
    let turing = device.with_target(Target::SM_75).unwrap_or(device.clone());
    assert_refused(
        trace(&turing, [1, 32], || op(Op::CopyCommit)).results(&turing),
        "cp.async needs sm_80",
    );
    Ok(())
}

fn equal_kernels_compile_once(device: &Device) -> Outcome {
    let [first, again, other] = [11, 11, 12].map(|turns| stepper(device, turns).compile(device));
    let (first, again, other) = (first?, again?, other?);
    assert!(std::ptr::eq(first.ir(), again.ir()) && !std::ptr::eq(first.ir(), other.ir()));
    Ok(())
}

fn streams_wait_for_the_tensors_they_share(device: &Device) -> Outcome {
    let (streams, trial) = ([device.stream()?, device.stream()?], stepper(device, 5000));
    let mut buffers = trial.upload(&streams[0])?;
    (0..5).try_for_each(|turn| trial.launch(device, &streams[turn % 2], &mut buffers))?;
    assert_eq!(words(streams[1].download(&buffers[0])?), stepped(25_000));
    Ok(())
}

/// One thread launches, one replays a graph of two launches, and one watches that it sees no replay
/// half done.
fn threads_with_streams_of_their_own_lose_no_update(device: &Device) -> Outcome {
    const TURNS: u32 = 300;
    let (stream, once, twice) = (device.stream()?, stepper(device, 1), stepper(device, 2));
    let mut buffers = once.upload(&stream)?;
    once.compile(device)?;
    let graph =
        stream.capture(|| (0..2).try_for_each(|_| once.launch(device, &stream, &mut buffers)))?;
    let half_done = Vec::from_iter((0..=2 * TURNS).map(|pairs| slow(1, 2 * pairs + 1)));
    thread::scope(|scope| {
        let replays = scope.spawn(|| {
            let own = device.stream()?;
            (0..TURNS).try_for_each(|_| own.replay(&graph))
        });
        for _ in 0..TURNS {
            twice.launch(device, &stream, &mut buffers)?;
            assert!(!half_done.contains(&words(stream.download(&buffers[0])?)[1]));
        }
        replays.join().expect("it does not panic")
    })?;
    assert_eq!(words(stream.download(&buffers[0])?), stepped(4 * TURNS));
    Ok(())
}

/// A worker that waits for the simulator must not take up another replay, which would wait for the
/// first.
fn a_thread_pool_may_replay_one_graph(device: &Device) -> Outcome {
    let (stream, trial) = (device.stream()?, stepper(device, 1));
    let mut buffers = trial.upload(&stream)?;
    trial.compile(device)?;
    let graph = stream.capture(|| trial.launch(device, &stream, &mut buffers))?;
    (0..500)
        .into_par_iter()
        .with_max_len(1)
        .try_for_each(|_| device.stream()?.replay(&graph))?;
    assert_eq!(words(stream.download(&buffers[0])?), stepped(500));
    Ok(())
}

fn placeholders_have_views_and_pass_only_a_dry_run(device: &Device) -> Outcome {
    let huge = Tensor::<f32, 2>::placeholder([1 << 30, 1 << 30])?;
    assert_eq!(
        huge.view().select::<1>(0, 2)?.slice(0, 3..)?.address(),
        (2 << 32) + 12
    );
    assert_refused(
        Tensor::<u8, 2>::placeholder([usize::MAX, 2]),
        "too many elements",
    );

    let (stream, other, trial) = (device.stream()?, device.stream()?, stepper(device, 1));
    let (mut absent, mut real) = (vec![Tensor::placeholder([256])?], trial.upload(&stream)?);
    assert_refused(
        trial.launch(device, &stream, &mut absent),
        "a tensor is a placeholder",
    );
    assert_refused(stream.download(&absent[0]), "the tensor is a placeholder");
    assert_refused(
        stream.copy_from_host(&[0; 256], &mut absent[0]),
        "the tensor is a placeholder",
    );
    assert!(stream.owns(&real[0]) && !stream.owns(&absent[0]));

    let graph = stream.capture(|| trial.launch(device, &stream, &mut real))?;
    stream.dry_run(|| {
        trial.launch(device, &stream, &mut absent)?;
        trial.launch(device, &stream, &mut real)?;
        assert_refused(
            trial.launch(device, &stream, &mut [Tensor::placeholder([1 << 40])?]),
            "has an axis past",
        );
        stream.replay(&graph)?;
        other.replay(&graph)
    })?;
    stream.replay(&graph)?;
    assert_eq!(words(stream.download(&real[0])?), stepped(2));
    Ok(())
}

fn bytes_and_elements_are_the_same_memory(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let mut tensor = stream.upload(&[0x0201u16, 0x0403, 0x0605, 0x0807], [4])?;
    let [_, bytes] = tensor
        .view_mut()
        .slice(0, 1..)?
        .into_bytes()?
        .split_at(0, 2)?;
    assert_eq!(stream.download(bytes.cast::<u32>()?)?, [0x0807_0605]);
    assert_refused(
        tensor.view_mut().strided([2], [2])?.into_bytes(),
        "is not dense",
    );
    assert_refused(
        tensor
            .view_mut()
            .into_bytes()?
            .slice(0, 1..5)?
            .cast::<u32>(),
        "aligned elements of u32",
    );
    assert_eq!(
        TensorViewMut::<u8>::placeholder([1 << 40])?
            .cast::<f64>()?
            .shape(),
        [1 << 37]
    );
    Ok(())
}

/// Keeps the fields of each event.
struct Log(Arc<Mutex<Vec<String>>>);

impl<S: tracing::Subscriber> tracing_subscriber::Layer<S> for Log {
    fn on_event(&self, event: &tracing::Event<'_>, _: tracing_subscriber::layer::Context<'_, S>) {
        self.0.lock().expect("no panic").push(format!("{event:?}"));
    }
}

fn a_device_logs_each_compile_and_can_refuse_a_late_one() -> Outcome {
    use tracing_subscriber::layer::SubscriberExt;
    let (device, events) = (Device::simulator(), Arc::default());
    // Other tests compile meanwhile, so this one's device is told by its target.
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(Log(Arc::clone(&events))),
    )?;
    let device = device.with_target("sm_87".parse()?)?;
    let [warm, late] = [1, 2].map(|turns| stepper(&device, turns));
    warm.compile(&device)?;
    device.clone().refuse_compiles(true);
    warm.compile(&device)?;
    assert_refused(
        late.compile(&device),
        "conformance: it has not been compiled",
    );
    assert_refused(late.compile(&device), "warm its plan");
    device.refuse_compiles(false);
    late.compile(&device)?;
    let events = events.lock().expect("no panic");
    assert_eq!(
        events
            .iter()
            .filter(|event| event.contains("sm_87") && event.contains("\"conformance\""))
            .count(),
        2
    );
    Ok(())
}

fn graphs_run_only_when_replayed(device: &Device) -> Outcome {
    let (stream, other, trial) = (device.stream()?, device.stream()?, stepper(device, 1));
    let mut buffers = trial.upload(&stream)?;
    trial.compile(device)?;
    let graph =
        stream.capture(|| (0..2).try_for_each(|_| trial.launch(device, &stream, &mut buffers)))?;
    assert_eq!(words(stream.download(&buffers[0])?), stepped(0));
    [&stream, &other, &stream]
        .into_iter()
        .try_for_each(|stream| stream.replay(&graph))?;
    assert_eq!(words(other.download(&buffers[0])?), stepped(6));
    // The graph keeps its tensor alive.
    drop(buffers);
    stream.replay(&graph)?;
    Ok(stream.synchronize()?)
}

/// Follows Collatz's sequence down to 1, with a kernel for each kind of step.
fn graphs_loop_and_branch_on_the_device(device: &Device) -> Outcome {
    // Each kernel makes its second word of its first and its second.
    let kernel = |rule: fn(V, V) -> V| {
        let trial = trace(device, [1, 1], || {
            let [from, to] = [(); 2].map(|()| buffer(&[0u32], |_| Vec::new()).at(0));
            store(to, rule(load(Type::U32, from), load(Type::U32, to)));
        });
        trial.compile(device)
    };
    let parity = kernel(|n, _| n % 2)?;
    let halve = kernel(|_, n| n / 2)?;
    let triple = kernel(|_, n| n * 3 + 1)?;
    let less_one = kernel(|n, _| n - 1)?;
    let count = kernel(|_, count| count + 1)?;
    let stream = device.stream()?;
    let launch = |kernel: &CompiledKernel, from: TensorView<u32>, to: TensorViewMut<u32>| {
        let mut binder = Binder::default();
        binder.tensor(from);
        binder.tensor_mut(to);
        // SAFETY: each kernel reads one word of the first tensor, and writes one of the second.
        unsafe { kernel.launch(&stream, &binder) }
    };
    let word = || stream.zeros::<u32, 1>([1]);
    let [mut n, mut is_odd, mut go_on] = [word()?, word()?, word()?];
    let mut counts = stream.zeros::<u32, 1>([3])?;
    let graph = stream.capture(|| {
        launch(&less_one, n.view(), go_on.view_mut())?;
        stream.repeat_while(&mut go_on, |go_on| {
            launch(&parity, n.view(), is_odd.view_mut())?;
            stream.if_else(&is_odd, |odd| {
                launch(
                    if odd { &triple } else { &halve },
                    is_odd.view(),
                    n.view_mut(),
                )
            })?;
            let mut tally = |at: u32| {
                let at = at as usize;
                launch(&count, n.view(), counts.view_mut().slice(0, at..=at)?)
            };
            stream.switch(&is_odd, 2, &mut tally)?;
            stream.run_if(&is_odd, || tally(2))?;
            launch(&less_one, n.view(), go_on)
        })
    })?;
    let mut expected = [0; 2];
    for start in [27, 1, 6] {
        stream.copy_from_host(&[start], &mut n)?;
        stream.replay(&graph)?;
        let mut value = start;
        while value != 1 {
            expected[value as usize % 2] += 1;
            value = if value % 2 == 1 {
                value * 3 + 1
            } else {
                value / 2
            };
        }
        assert_eq!(
            stream.download(&counts)?,
            [expected[0], expected[1], expected[1]]
        );
    }
    assert!(stream.shares_with_a_graph(&counts));
    Ok(())
}

fn impossible_loops_and_branches_are_refused(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let mut flag = stream.zeros::<u32, 1>([1])?;
    let pair = stream.zeros::<u32, 1>([2])?;
    let absent = Tensor::<u32>::placeholder([1])?;
    let nothing = || Ok::<(), Error>(());
    assert_refused(stream.run_if(&flag, nothing), "inside `Stream::capture`");
    stream.capture(|| {
        assert_refused(stream.run_if(&pair, nothing), "has 2 values");
        assert_refused(stream.run_if(&absent, nothing), "placeholder");
        assert_refused(stream.switch(&flag, 0, |_| nothing()), "no cases");
        nothing()
    })?;
    let endless = stream.capture(|| stream.repeat_while(&mut flag, |_| nothing()));
    assert_refused(endless, "would never end");
    let ignoring = stream.capture(|| {
        assert_refused(stream.run_if(&flag, || stream.synchronize()), "synchronize");
        nothing()
    });
    assert_refused(ignoring, "a branch of this capture has failed");
    stream.dry_run(|| stream.repeat_while(&mut flag, |_| nothing()))?;
    Ok(stream.synchronize()?)
}

/// A slow kernel on each side of an exchange, whose two ends keep separate histories.
fn dlpack_keeps_the_order_of_streams(device: &Device) -> Outcome {
    const TURNS: u32 = 2_000_000;
    let [producer, consumer, other] = [device.stream()?, device.stream()?, device.stream()?];
    let trial = stepper(device, TURNS);
    let mut buffers = trial.upload(&producer)?;
    trial.launch(device, &producer, &mut buffers)?;
    let managed = consumer.to_dlpack(buffers.remove(0))?;
    // SAFETY: the tensor is ready on this stream, and nothing else uses it.
    buffers.push(unsafe { consumer.from_dlpack(managed) }?.into_tensor()?);
    trial.launch(device, &other, &mut buffers)?;
    assert_eq!(
        words(producer.download(&buffers[0])?)[1],
        slow(1, 2 * TURNS)
    );
    Ok(())
}

fn captures_refuse_the_host(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let mut tensor: Tensor<u8> = stream.upload(&[1, 2], [2])?;
    assert_refused(stream.capture(|| stream.synchronize()), "captur");
    assert_refused(
        stream.capture(|| stream.download(&tensor).map(drop)),
        "captur",
    );
    assert_refused(
        stream.capture(|| stream.copy_from_host(&[3, 4], &mut tensor)),
        "captur",
    );
    let graph = stream.capture(|| stream.zeros::<u8, 1>([1]).map(drop))?;
    assert_refused(stream.capture(|| stream.replay(&graph)), "captur");
    assert!(!stream.is_capturing());
    assert_eq!(stream.download(&tensor)?, [1, 2]);
    Ok(())
}

fn graphs_report_faults_to_the_replaying_stream(device: &Device) -> Outcome {
    let (stream, other, (trial, line)) = (device.stream()?, device.stream()?, faulty(device, 5));
    let mut buffers = trial.upload(&stream)?;
    trial.compile(device)?;
    let graph = stream.capture(|| trial.launch(device, &stream, &mut buffers))?;
    for stream in [&stream, &other] {
        stream.synchronize()?;
        stream.replay(&graph)?;
        assert_fault(stream.synchronize(), line);
    }
    // The stream that captured it does not take the fault, and nor does one of two that replay it.
    other.replay(&graph)?;
    other.cuda().map(|queue| queue.synchronize()).transpose()?;
    stream.synchronize()?;
    stream.replay(&graph)?;
    assert_fault(stream.synchronize(), line);
    assert_fault(other.synchronize(), line);
    Ok(stream.synchronize()?)
}

fn devices_do_not_mix(gpu: &Device) -> Outcome {
    let simulator = Device::simulator();
    for (device, other) in [(gpu, &simulator), (&simulator, gpu)] {
        let (stream, foreign, trial) = (device.stream()?, other.stream()?, stepper(gpu, 1));
        let mut buffers = trial.upload(&stream)?;
        assert_refused(
            trial.launch(other, &foreign, &mut buffers),
            "a tensor is on another device",
        );
        assert_refused(
            trial.launch(other, &stream, &mut buffers),
            "compiled for another device",
        );
        assert_refused(foreign.download(&buffers[0]), "on another device");
        assert_refused(
            foreign.copy_from_host(&[0; 256], &mut buffers[0]),
            "on another device",
        );
        trial.compile(device)?;
        let graph = stream.capture(|| trial.launch(device, &stream, &mut buffers))?;
        assert_refused(foreign.replay(&graph), "captured on another device");
    }
    Ok(())
}

fn an_upload_to_a_view_leaves_the_rest_alone(device: &Device) -> Outcome {
    let stream = device.stream()?;
    for (shape, strides) in [
        ([1, 1, 5], [0, 0, 1]),
        ([3, 2, 4], [20, 4, 1]),
        ([3, 2, 3], [20, 5, 1]),
        ([4, 3, 2], [1, 20, 8]),
        ([2, 0, 2], [9, 4, 2]),
    ] {
        let mut tensor = stream.zeros::<u16, 1>([64])?;
        let mut expected = [0; 64];
        let [outer, rows, columns] = shape;
        let values = Vec::from_iter(1..=(outer * rows * columns) as u16);
        for (index, &value) in values.iter().enumerate() {
            let at = [
                index / columns / rows,
                index / columns % rows,
                index % columns,
            ];
            expected[3 + (0..3).map(|axis| at[axis] * strides[axis]).sum::<usize>()] = value;
        }
        let mut view = tensor.view_mut().slice(0, 3..)?.strided(shape, strides)?;
        assert_refused(stream.copy_from_host(&[1], view.view_mut()), "upload");
        stream.copy_from_host(&values, view)?;
        assert_eq!(stream.download(&tensor)?, expected);
    }
    Ok(())
}

fn staged_copies_keep_the_order_of_the_stream(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let mut tensor = stream.zeros::<u32, 2>([3, 2])?;
    let mut up = stream.staging(2)?;
    let mut downs = [stream.staging(6)?, stream.staging(6)?];
    for (row, down) in downs.iter_mut().enumerate() {
        let values = [row as u32 + 1, 9];
        stream.upload_async(&values, &mut up, tensor.view_mut().select::<1>(0, row)?)?;
        stream.download_async(tensor.view().slice(0, ..2)?, down)?;
    }
    assert_eq!(downs[1].wait()?, [1, 9, 2, 9]);
    assert_eq!(downs[0].wait()?, [1, 9, 0, 0]);

    assert_refused(up.wait(), "no download");
    assert_refused(stream.download_async(&tensor, &mut up), "holds 2");
    assert_refused(stream.upload_async(&[1], &mut up, &mut tensor), "upload");
    let [down, _] = &mut downs;
    assert_refused(
        stream.download_async(tensor.view().t(), down),
        "a dense view",
    );
    assert_refused(
        stream.capture(|| stream.download_async(&tensor, down)),
        "captur",
    );
    Ok(())
}
