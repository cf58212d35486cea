//! Capture and replay: what a graph keeps alive, how it is ordered, and what a capture allows.

use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::Arc;

use warploom_cuda::{Arguments, Buffer, Error, GraphNeeds, LaunchConfig, Result, Stream, Update};

use crate::{Kernel, assert_refused, setup, words};

#[test]
fn a_capture_uses_earlier_buffers_and_each_replay_is_ordered_like_a_launch() -> Result<()> {
    let (_driver, [first, second, third]) = setup();
    let [mut input, mut output] = words(&first);
    first.fill(&mut input, 1)?;
    let graph = second.capture(|| second.copy(&input, &mut output))?;
    assert_eq!(third.download(&output)?, [0; 4]);
    for (value, stream) in [(2, &second), (3, &third), (4, &first)] {
        first.fill(&mut input, value)?;
        stream.replay(&graph)?;
        assert_eq!(second.download(&output)?, [value; 4]);
    }
    Ok(())
}

#[test]
fn a_graph_keeps_its_buffers_kernel_and_shares_alive() -> Result<()> {
    let (driver, [stream]) = setup();
    let (kernel, [input, mut output]) = (Kernel::load(stream.context())?, words(&stream));
    let (report, share) = (stream.context().mapped_words(4)?, Arc::new(()));
    let reporter = kernel.0.module().function("w")?;
    let addresses = [input.address(), output.address()];
    let word = report.address();
    let graph = stream.capture(|| {
        kernel.run(&stream, &input, &mut output)?;
        let parameters = &[ptr::from_ref(&word).cast()];
        let arguments = Arguments {
            parameters,
            accesses: &[report.access()],
            keep_alive: &[&share],
        };
        // SAFETY: the kernel writes the mapped words and nothing else.
        unsafe { stream.launch(&reporter, &LaunchConfig::new([1; 3], [1; 3]), arguments) }
    })?;
    drop((kernel, reporter, input, output, report));
    stream.replay(&graph)?;
    assert_eq!(
        (
            addresses.map(|address| driver.is_freed(address)),
            Arc::strong_count(&share)
        ),
        ([false; 2], 2)
    );
    drop(graph);
    assert_eq!(
        (
            addresses.map(|address| driver.is_freed(address)),
            Arc::strong_count(&share)
        ),
        ([true; 2], 1)
    );
    Ok(())
}

#[test]
fn allocating_dropping_and_other_streams_work_go_on_during_a_capture() -> Result<()> {
    let (driver, [stream, other]) = setup();
    let [unrelated, earlier, mut output] = words(&stream);
    let (pinned, kernel) = (
        stream.context().pinned::<u32>(4)?,
        Kernel::load(stream.context())?,
    );
    let (unrelated_address, pinned_address) = (unrelated.address(), pinned.as_ptr() as u64);
    let graph = stream.capture(|| {
        assert!(stream.is_capturing() && !other.is_capturing());
        drop((unrelated, pinned, kernel));
        assert!(driver.is_freed(unrelated_address) && !driver.is_freed(pinned_address));
        assert_eq!(other.download(&earlier)?, [0; 4]);

        let mut scratch = stream.zeros::<u32>(4)?;
        assert_eq!(other.download(&scratch)?, [0; 4]);
        stream.fill(scratch.slice_mut(..2)?, 8)?;
        stream.copy(&scratch, &mut output)
    })?;
    assert!(!stream.is_capturing() && driver.is_freed(pinned_address));
    other.replay(&graph)?;
    assert_eq!(stream.download(&output)?, [8, 8, 0, 0]);
    Ok(())
}

#[test]
fn what_a_graph_cannot_hold_is_refused_and_the_capture_survives() -> Result<()> {
    let (_driver, [stream]) = setup();
    let ([mut buffer], event) = (words(&stream), stream.record()?);
    let nothing = || Ok::<(), Error>(());
    let empty = stream.capture(nothing)?;
    let graph = stream.capture(|| {
        let reason = "while a graph is being captured";
        assert_refused(stream.copy_from_host(&[1; 4], &mut buffer), reason);
        assert_refused(stream.download(&buffer), reason);
        assert_refused(stream.synchronize(), reason);
        assert_refused(stream.context().synchronize(), reason);
        assert_refused(stream.record(), reason);
        assert_refused(stream.wait(&event), reason);
        assert_refused(stream.replay(&empty), reason);
        assert_refused(stream.capture(nothing), reason);
        stream.fill(&mut buffer, 2)
    })?;
    // SAFETY: the legacy stream is always alive.
    let legacy = unsafe { Stream::borrow_raw(stream.context(), ptr::null_mut()) };
    assert_refused(legacy.capture(nothing), "borrowed stream");
    legacy.replay(&graph)?;
    assert_eq!(stream.download(&buffer)?, [2; 4]);
    Ok(())
}

#[test]
fn an_error_or_a_panic_ends_the_capture_and_discards_its_work() -> Result<()> {
    let (_driver, [stream]) = setup();
    let [mut buffer] = words(&stream);
    assert_refused(
        stream.capture(|| stream.fill(&mut buffer, 1).and(stream.synchronize())),
        "synchronize",
    );
    let unwinding = || stream.capture::<Error>(|| panic::resume_unwind(Box::new(())));
    assert!(panic::catch_unwind(AssertUnwindSafe(unwinding)).is_err());
    assert_eq!(stream.download(&buffer)?, [0; 4]);
    Ok(())
}

#[test]
fn a_replay_cannot_touch_pinned_memory_that_the_host_holds() -> Result<()> {
    let (_driver, [stream]) = setup();
    let ([mut buffer], mut pinned) = (words(&stream), stream.context().pinned::<u32>(4)?);
    let upload = stream.capture(|| stream.copy_from_pinned(&pinned, &mut buffer))?;
    let download = stream.capture(|| stream.copy_to_pinned(&buffer, &mut pinned))?;

    let mut writing = pinned.write()?;
    writing.fill(5);
    assert_refused(stream.replay(&upload), "host is still using");
    drop(writing);
    let reading = pinned.read()?;
    stream.replay(&upload)?;
    assert_refused(stream.replay(&download), "host is still using");
    drop(reading);
    stream.replay(&download)?;
    assert_eq!(*pinned.read()?, [5; 4]);
    Ok(())
}

#[test]
fn built_nodes_follow_their_conflicts_and_the_nodes_they_name_and_nothing_else() -> Result<()> {
    let (driver, [stream]) = setup();
    let ([mut a, mut b, mut c, mut d], mut builder) =
        (words(&stream), stream.context().graph_builder()?);
    builder.add(&[], |stream| stream.fill(&mut a, 1))?;
    builder.add(&[], |stream| stream.copy(&a, &mut b))?;
    let third = builder.add(&[], |stream| stream.copy(&a, &mut c))?;
    builder.add(&[], |stream| stream.fill(&mut a, 2))?;
    builder.add(&[third], |stream| stream.fill(&mut d, 3))?;
    assert_eq!(
        driver.graph_edges(),
        [&[][..], &[0], &[0], &[0, 1, 2], &[2]]
    );
    assert_refused(
        stream
            .context()
            .graph_builder()?
            .add(&[third], |stream| stream.fill(&mut d, 3)),
        "another builder",
    );
    drop(a);
    stream.replay(&builder.build()?)?;
    assert_eq!(
        [
            stream.download(&b)?,
            stream.download(&c)?,
            stream.download(&d)?
        ],
        [[1; 4], [1; 4], [3; 4]]
    );
    Ok(())
}

#[test]
fn an_update_swaps_what_a_graph_holds_and_a_failed_one_changes_nothing() -> Result<()> {
    let (driver, [stream, other]) = setup();
    let [mut old, mut new] = words(&stream);
    let (mut graph, address) = (stream.capture(|| stream.fill(&mut old, 1))?, old.address());
    other.replay(&graph)?;
    drop(old);
    assert!(!driver.is_freed(address));
    assert_eq!(
        stream.recapture(&mut graph, || stream.fill(&mut new, 2))?,
        Update::InPlace
    );
    assert!(driver.is_freed(address));
    let twice = || {
        stream
            .fill(&mut new, 2)
            .and(stream.fill(new.slice_mut(2..)?, 3))
    };
    assert_eq!(stream.recapture(&mut graph, twice)?, Update::Rebuilt);
    assert_refused(
        stream.recapture(&mut graph, || stream.synchronize()),
        "being captured",
    );
    other.replay(&graph)?;
    assert_eq!(stream.download(&new)?, [2, 2, 3, 3]);
    Ok(())
}

#[test]
fn work_on_a_borrowed_stream_can_join_its_owners_capture() -> Result<()> {
    let (_driver, [owner]) = setup();
    let [mut input, theirs] = words(&owner);
    // SAFETY: the owner outlives it, and is captured only around `join_capture`.
    let borrowed = unsafe { Stream::borrow_raw(owner.context(), owner.raw()) };
    borrowed.fill(&mut input, 7)?;
    let work = || {
        assert_refused(borrowed.synchronize(), "captur");
        // SAFETY: the buffer outlives the graph, and one stream has all the work.
        let mut lent = unsafe { Buffer::borrow_raw(&borrowed, theirs.address(), theirs.len()) }?;
        borrowed.copy(&input, &mut lent)
    };
    let needs = &mut GraphNeeds::default();
    // SAFETY: likewise, and the owner is capturing.
    let graph = owner.capture(|| unsafe { borrowed.join_capture(needs, work) })?;
    assert!(borrowed.shares(input.allocation()));
    assert_eq!(owner.download(&theirs)?, [0; 4]);
    owner.replay(&graph)?;
    assert_eq!(owner.download(&theirs)?, [7; 4]);
    assert_eq!(borrowed.download(&input)?, [7; 4]);
    // SAFETY: it is refused.
    assert_refused(unsafe { owner.join_capture(needs, work) }, "not borrowed");
    Ok(())
}
