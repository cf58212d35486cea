//! How much of a problem the chip holds at once.

use warploom_runtime::Device;
use warploom_runtime::lang::Target;

use super::geometry::widest_aligned;
use super::{MAX_LINE, Mode, Pressure, Problem};

pub(super) const BLOCK: usize = 256;
/// The bytes of registers that a thread may fill with inputs, counted as widened.
pub(super) const HELD_BYTES: usize = 256;
/// The inputs of one line that a block reads again from the L2 cache at little cost, and the most that
/// a cluster does.
const CACHED_BYTES: [usize; 2] = [64 << 10, 512 << 10];
/// The size from which a tensor's traffic matters more than a further launch.
const LARGE_BYTES: usize = 1 << 20;

/// The fewest elements that are worth a partial sum of their own.
const SUMMED_ELEMENTS: usize = 1 << 12;

/// The least of neighbouring rows that a block takes, where lines lie across them. Narrower blocks
/// have more threads for each line, and make worse use of DRAM.
pub(super) fn bytes_across(mode: Mode) -> usize {
    match mode {
        Mode::Passes(_) => 64,
        Mode::Ordered => 128,
        _ => 256,
    }
}

/// The bytes of registers that an element of the first so many slots takes.
pub(super) fn held_bytes(problem: &Problem, inputs: usize) -> usize {
    let inputs = problem.slots.iter().take(inputs).flatten();
    let held = inputs.filter(|operand| problem.steps(operand)[1] != 0);
    let bytes = held.map(|operand| operand.ty.widened().bytes() as usize);
    bytes.sum::<usize>().max(4)
}

/// The elements of each of so many inputs that a block's registers hold.
fn held_by_block(problem: &Problem, mode: Mode, inputs: usize) -> usize {
    let room = match mode {
        Mode::Passes(Pressure::High) => HELD_BYTES * 3 / 4,
        _ => HELD_BYTES,
    };
    BLOCK * room / held_bytes(problem, inputs)
}

/// Into how many [sums over rows](super::Row::sum_over_rows) a problem's rows are best divided: one for
/// each block, or pair of blocks, that is resident. `None` if its lines do not suit such sums.
pub(super) fn partial_sums(problem: &Problem, inputs: usize, device: &Device) -> Option<usize> {
    // The blocks of a cluster need registers for their exchanges too.
    let blocks_per_line = match problem.width() <= BLOCK * HELD_BYTES / held_bytes(problem, inputs)
    {
        true => 1,
        false => {
            problem
                .width()
                .div_ceil(held_by_block(problem, Mode::Passes(Pressure::High), inputs))
        }
    };
    // Two sums of each element that a block holds, and its exchanges.
    let has_room = device.target().shared_bytes() as usize > BLOCK * HELD_BYTES + 4096;
    let is_plain =
        has_room && problem.shape.len() == problem.row_axes + 1 && !problem.lies_across_rows();
    // Larger clusters leave multiprocessors unused, so that some would wait for a second wave.
    let most = device.target().max_cluster().min(2) as usize;
    (is_plain && problem.width() > 0 && blocks_per_line <= most && problem.rows() <= MAX_LINE).then(
        || {
            let resident = 2 * device.sm_count() as usize / blocks_per_line;
            let worthwhile =
                problem.rows() * problem.width().min(SUMMED_ELEMENTS) / SUMMED_ELEMENTS;
            resident.min(worthwhile).max(1)
        },
    )
}

/// Whether one kernel that passes over each line several times reads memory only once, and in whole
/// sectors. If not, two kernels that each fill the device are quicker.
pub(super) fn stays_on_chip(problem: &Problem, mode: Mode, inputs: usize, target: Target) -> bool {
    let size = problem.lead_bytes();
    let bytes = problem.width().saturating_mul(size);
    let cluster = target.max_cluster() as usize;
    let held_by_block = held_by_block(problem, mode, inputs);
    if problem.rows() == 0 {
        true
    } else if problem.lies_across_rows() {
        problem.width() <= held_by_block / problem.rows_per_block(mode)
    } else if let [_, .., piece] = problem.shape[problem.row_axes..] {
        let is_small = problem.rows().saturating_mul(bytes) < LARGE_BYTES;
        let vector = widest_aligned(problem, problem.shape.len() - 1);
        let has_sectors = piece * size >= 64 && vector * size >= 8;
        match is_small {
            true => problem.width() <= held_by_block * cluster,
            false => problem.width() <= held_by_block && has_sectors,
        }
    } else {
        let read = bytes.saturating_mul(problem.slots.iter().take(inputs).flatten().count());
        // With a line to a block, it takes many lines to fill the device.
        read <= CACHED_BYTES[0] * cluster || read <= CACHED_BYTES[1] && problem.rows() >= 128
    }
}
