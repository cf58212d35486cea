//! Tensor contraction: a GEMM over views whose axes are merged into batches, M, N and K.

use std::fmt;
use std::sync::OnceLock;

use warploom_runtime::lang::{Access, Element, Factor, Feature, In, Layout, Order, Out, Scalar, View, kernel};
use warploom_runtime::{Device, Error, Kernel, Result, Stream, Tensor, TensorView, TensorViewMut, ensure};

use super::compose::{Arithmetic, Destination, Direct, Model, Product, Size, Tiles, Work};
use super::input::of_batch;
use super::kernels::Batches;
use super::matrices::Strided;
use super::problem::MAX_SIZE;
use super::{Config, Fusion, Gemm, Matrices, MatricesMut, Plan, Reads};
use crate::cache::Kernels;
use crate::tuning::{Outcome, Ranked, Tuned, rank};

const NAME: &str = "contraction";
/// How the name of its problem in the tuning file ends. A plain GEMM has the GEMM's own entries.
const MERGED: &str = "merged";
/// How many configurations the tuner tries.
const CANDIDATES: usize = 12;

/// A sum of products over the axes that two tensors share, as `einsum` writes it: `"bhqd,bhkd->bhqk"`.
///
/// Where the strides of each kind of axis merge into one, it is a plain [`Gemm`], at that speed. Otherwise the portable
/// kernel reads through merged views, and nothing is copied.
///
/// ```
/// use warploom_ops::gemm::Contraction;
/// use warploom_runtime::Device;
///
/// let device = Device::best()?;
/// let stream = device.stream()?;
/// let (a, b) = (stream.upload(&[1.0f32; 24], [2, 3, 4])?, stream.upload(&[2.0; 40], [4, 5, 2])?);
/// let mut out = stream.alloc([5, 3])?;
/// Contraction::new(&device, "imj,jni->nm", a.shape(), b.shape())?.run(&stream, &a, &b, &mut out)?;
/// assert_eq!(stream.download(&out)?, [16.0; 15]);
/// # Ok::<(), warploom_runtime::Error>(())
/// ```
pub struct Contraction<T: Factor, const A: usize, const B: usize, const R: usize> {
    device: Device,
    /// Of A, B and the output.
    tensors: [Axes; 3],
    /// By whether A and B are transposed.
    plans: [[OnceLock<Plan<T>>; 2]; 2],
    /// For axes that do not merge.
    merged: Kernels<Config, Parameters<T, A, B, R>>,
    tuned: Tuned<Config>,
    chosen: OnceLock<Config>,
}

type Parameters<T, const A: usize, const B: usize, const R: usize> =
    (In<T, A>, In<T, B>, Out<<T as Factor>::Product, R>);

/// A and B as the operands of a plain GEMM, and whether each is transposed.
type Plain<'a, T> = ([Matrices<'a, T>; 2], [bool; 2]);

/// A tensor's shape, and which of its axes make up its batches, its rows and its columns.
#[derive(Clone, Debug)]
struct Axes {
    shape: Vec<usize>,
    kinds: [Vec<usize>; 3],
}

impl Axes {
    fn sizes(&self) -> [usize; 3] {
        self.kinds.each_ref().map(|axes| axes.iter().fold(1usize, |size, &axis| size.saturating_mul(self.shape[axis])))
    }

    /// The strides of the three merged axes, if each has one.
    fn strides(&self, strides: &[usize]) -> Option<[usize; 3]> {
        let [batches, rows, columns] = self.kinds.each_ref().map(|axes| {
            let axes = Vec::from_iter(axes.iter().copied().filter(|&axis| self.shape[axis] != 1));
            let are_nested =
                axes.windows(2).all(|pair| Some(strides[pair[0]]) == strides[pair[1]].checked_mul(self.shape[pair[1]]));
            are_nested.then(|| axes.last().map_or(0, |&axis| strides[axis]))
        });
        Some([batches?, rows?, columns?])
    }

    /// Whether its last axis, which is taken to be the contiguous one, is one of its rows'.
    fn order(&self) -> Order {
        if self.kinds[1].contains(&self.shape.len().wrapping_sub(1)) { Order::ColumnMajor } else { Order::RowMajor }
    }

    fn merged<T: Element, const R: usize, A: Access>(&self, view: View<T, R, A>) -> View<T, 3, A> {
        let merge = |layout: Layout, (first, axes): (usize, &Vec<usize>)| match axes.len() {
            0 => layout.insert(first),
            count => layout.merge(first..first + count),
        };
        let view = view.with_shape(std::array::from_fn::<_, R, _>(|axis| self.shape[axis] as u32));
        view.transform(|layout| self.kinds.iter().enumerate().fold(layout.permute(self.kinds.concat()), merge))
    }
}

#[kernel]
fn contract<T: Factor, const A: usize, const B: usize, const R: usize>(
    a: In<T, A>,
    b: In<T, B>,
    out: Out<T::Product, R>,
    #[constant] axes: &[Axes; 3],
    #[constant] orders: [Order; 2],
    #[constant] config: Config,
) {
    let (loader, out) = (Batches { a: axes[0].merged(a), b: axes[1].merged(b), orders }, axes[2].merged(out));
    let ([batches, rows, columns], fusion) = (out.shape(), Fusion::plain());
    let outlet = |work: Work| (of_batch(&out, work.batch), ());
    let (tiles, destination) = (Tiles::new(batches, [rows, columns]), &Destination::new(&fusion, &outlet, false));
    // SAFETY: no thread has touched global memory yet.
    unsafe { Product { loader: &loader, main_loop: &Direct::default(), tiles, destination }.run(config) };
}

/// The letters of A, B and the output.
fn parse(formula: &str, ranks: [usize; 3]) -> Result<[Vec<char>; 3]> {
    let parts = formula.split_once("->").and_then(|(inputs, out)| inputs.split_once(',').map(|(a, b)| [a, b, out]));
    let parts = parts.ok_or_else(|| Error::invalid(NAME, format!("`{formula}` is not a formula like `ik,kj->ij`")))?;
    let letters = parts.map(|part| Vec::from_iter(part.chars().filter(|letter| !letter.is_whitespace())));
    for ((own, rank), name) in letters.iter().zip(ranks).zip(["A", "B", "the output"]) {
        ensure!(own.len() == rank, NAME, "`{formula}` gives {name} {} axes, and it has {rank}", own.len());
        for (axis, letter) in own.iter().enumerate() {
            ensure!(
                letter.is_alphabetic() && !own[..axis].contains(letter),
                NAME,
                "in `{formula}`, each axis of {name} needs a letter of its own"
            );
            let count = letters.iter().filter(|others| others.contains(letter)).count();
            ensure!(count > 1, NAME, "in `{formula}`, only {name} has the axis `{letter}`");
        }
    }
    Ok(letters)
}

impl<T: Factor, const A: usize, const B: usize, const R: usize> Contraction<T, A, B, R> {
    /// A plan for tensors of these shapes. Each letter of the formula is an axis of two tensors, or of all three.
    pub fn new(device: &Device, formula: &str, a: [usize; A], b: [usize; B]) -> Result<Self> {
        let (letters, target) = (parse(formula, [A, B, R])?, device.target());
        ensure!(target.has(Feature::Mma), NAME, "it needs sm_80 or later, and the target is {target}");
        let place = |tensor: usize, letter: &char| letters[tensor].iter().position(|own| own == letter);
        let extents = |letter| [place(0, letter).map(|axis| a[axis]), place(1, letter).map(|axis| b[axis])];
        for letter in &letters[0] {
            if let [Some(of_a), Some(of_b)] = extents(letter) {
                ensure!(of_a == of_b, NAME, "the axis `{letter}` has {of_a} elements in A, and {of_b} in B");
            }
        }
        // A kind of axis is known by the tensor that lacks it, and has the order of the output, or of A.
        let kind = |lacking: Option<usize>| {
            let all = &letters[if lacking == Some(2) { 0 } else { 2 }];
            Vec::from_iter(
                all.iter().filter(|letter| (0..3).find(|&tensor| place(tensor, letter).is_none()) == lacking),
            )
        };
        let [batch, m, n, k] = [None, Some(1), Some(0), Some(2)].map(kind);
        let tensors =
            [(0, [&batch, &m, &k]), (1, [&batch, &k, &n]), (2, [&batch, &m, &n])].map(|(tensor, kinds)| Axes {
                shape: letters[tensor]
                    .iter()
                    .filter_map(|letter| extents(letter).into_iter().flatten().next())
                    .collect(),
                kinds: kinds.map(|kind| kind.iter().filter_map(|letter| place(tensor, letter)).collect()),
            });
        let largest =
            tensors.iter().flat_map(|axes| axes.sizes().into_iter().chain(axes.shape.clone())).max().unwrap_or(0);
        ensure!(
            largest <= MAX_SIZE,
            NAME,
            "its axes merge into one of {largest} elements, and the limit is {MAX_SIZE}"
        );
        let [of_a, of_b, of_out] = letters.each_ref().map(String::from_iter);
        let tuned = Tuned::read(device, format!("{NAME} {} {of_a},{of_b}->{of_out} {a:?} {b:?} ", T::TYPE), str::parse);
        let (plans, merged, chosen) = Default::default();
        Ok(Self { device: device.clone(), tensors, plans, merged, tuned, chosen })
    }

    /// The shape of the output.
    pub fn output_shape(&self) -> [usize; R] {
        std::array::from_fn(|axis| self.tensors[2].shape[axis])
    }

    /// Puts a run on a stream. The tensors may have any strides.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        a: impl Into<TensorView<'a, T, A>>,
        b: impl Into<TensorView<'a, T, B>>,
        out: impl Into<TensorViewMut<'a, T::Product, R>>,
    ) -> Result<()> {
        self.launch(stream, a.into(), b.into(), out.into(), None)
    }

    /// [`Self::run`] with the caller's workspace: dense, aligned to 16 bytes, and [long enough](Self::workspace_len).
    pub fn run_in<'a>(
        &self,
        workspace: impl Into<TensorViewMut<'a, u8>>,
        stream: &Stream,
        a: impl Into<TensorView<'a, T, A>>,
        b: impl Into<TensorView<'a, T, B>>,
        out: impl Into<TensorViewMut<'a, T::Product, R>>,
    ) -> Result<()> {
        self.launch(stream, a.into(), b.into(), out.into(), Some(workspace.into()))
    }

    /// The bytes of workspace that a run on these operands can need.
    pub fn workspace_len<'a>(
        &self,
        a: impl Into<TensorView<'a, T, A>>,
        b: impl Into<TensorView<'a, T, B>>,
    ) -> Result<usize> {
        let Some(([a, b], turns)) = self.plain(a.into(), b.into())? else { return Ok(0) };
        self.plan(turns)?.workspace_len(self.size().batches, a, b)
    }

    /// Times the candidates on these operands and a dense output of its own, and gives them from the fastest on. Each must
    /// first agree with the default. This plan then uses the fastest for such runs, and it is saved for later ones.
    pub fn tune<'a>(
        &mut self,
        stream: &Stream,
        a: impl Into<TensorView<'a, T, A>>,
        b: impl Into<TensorView<'a, T, B>>,
    ) -> Result<Vec<Ranked<Config>>> {
        let (a, b, mut out) = (a.into(), b.into(), stream.alloc(self.output_shape())?);
        if let Some((([a, b], turns), _)) = self.plain(a, b)?.zip(self.tensors[2].strides(&out.view().strides())) {
            let mut plan = self.gemm(turns)?;
            let ranking = plan.tune(stream, self.size().batches, a, b, ())?;
            self.plans[usize::from(turns[0])][usize::from(turns[1])] = plan.into();
            return Ok(ranking);
        }
        let mut outcome = Outcome::of([T::Sum::TYPE]);
        let run = |&config: &Config, out: &mut Tensor<T::Product, R>| self.kernel(config)?.launch(stream, a, b, out);
        let ranking =
            rank(&self.device, stream, self.candidates()?, &mut out, run, |out, run| outcome.check(stream, out, run))?;
        self.tuned.save(&self.device, MERGED.into(), ranking[0].config)?;
        self.chosen = ranking[0].config.into();
        Ok(ranking)
    }

    fn size(&self) -> Size {
        let ([batches, m, k], [.., n]) = (self.tensors[0].sizes(), self.tensors[1].sizes());
        Size::new(batches, [m, n, k])
    }

    fn check(&self, tensor: usize, given: &[usize]) -> Result<()> {
        let (name, wanted) = (["A", "B", "the output"][tensor], &self.tensors[tensor].shape);
        ensure!(wanted == given, NAME, "{name} has shape {given:?}, and must have {wanted:?}");
        Ok(())
    }

    /// Checks the operands, and merges their axes if their strides allow it.
    fn plain<'a>(&self, a: TensorView<'a, T, A>, b: TensorView<'a, T, B>) -> Result<Option<Plain<'a, T>>> {
        self.check(0, &a.shape()).and(self.check(1, &b.shape()))?;
        let [of_a, of_b, _] = &self.tensors;
        Ok(of_a.strides(&a.strides()).zip(of_b.strides(&b.strides())).map(|(a_strides, b_strides)| {
            let turns = [a_strides, b_strides].map(|strides| strides[1] == 1 && strides[2] != 1);
            // SAFETY: merged axes reach just the elements that their parts do.
            let (a, b) = unsafe {
                (
                    Matrices::relaid(a.address(), a.into(), of_a.sizes(), a_strides),
                    Matrices::relaid(b.address(), b.into(), of_b.sizes(), b_strides),
                )
            };
            ([a.t_if(turns[0]), b.t_if(turns[1])], turns)
        }))
    }

    fn launch<'a>(
        &self,
        stream: &Stream,
        a: TensorView<'a, T, A>,
        b: TensorView<'a, T, B>,
        out: TensorViewMut<'a, T::Product, R>,
        workspace: Option<TensorViewMut<'a, u8>>,
    ) -> Result<()> {
        let (plain, of_out) = (self.plain(a, b)?, &self.tensors[2]);
        self.check(2, &out.shape())?;
        if out.view().is_empty() {
            return Ok(());
        }
        let Some((([a, b], turns), strides)) = plain.zip(of_out.strides(&out.view().strides())) else {
            let tuned = || self.tuned.get(|| MERGED.into())?.compiled(|config| self.kernel(config));
            let config = get_or_try(&self.chosen, || tuned().map_or_else(|| Ok(self.candidates()?[0]), Ok))?;
            return self.kernel(*config)?.launch(stream, a, b, out);
        };
        // SAFETY: as for the operands.
        let out = MatricesMut(unsafe { Strided::relaid(out.view().address(), out.into(), of_out.sizes(), strides) });
        match workspace {
            Some(workspace) => self.plan(turns)?.run_in(workspace, stream, a, b, (), out),
            None => self.plan(turns)?.run(stream, a, b, (), out),
        }
    }

    fn gemm(&self, [turn_a, turn_b]: [bool; 2]) -> Result<Plan<T>> {
        let [_, n, k] = self.size().mnk;
        Gemm::new(n, k).transpose_a(turn_a).transpose_b(turn_b).build(&self.device)
    }

    fn plan(&self, turns: [bool; 2]) -> Result<&Plan<T>> {
        get_or_try(&self.plans[usize::from(turns[0])][usize::from(turns[1])], || self.gemm(turns))
    }

    fn orders(&self) -> [Order; 2] {
        if size_of::<T>() == 1 { super::format::ALONG_K } else { [0, 1].map(|operand| self.tensors[operand].order()) }
    }

    fn model(&self) -> Result<Model> {
        let fusion = Fusion::<T::Sum, (), T::Product>::plain();
        Ok(Model::new(&self.device, Arithmetic::of::<T>(self.orders()), &fusion)?.with_aligned(false))
    }

    /// Those for merged views that the model rates best, from the best on.
    fn candidates(&self) -> Result<Vec<Config>> {
        let (model, size) = (self.model()?, self.size());
        let mut configs = model.unaligned(size.mnk[1], Reads::Elements);
        configs.sort_by(|a, b| model.cycles(a, size).total_cmp(&model.cycles(b, size)));
        configs.truncate(CANDIDATES);
        ensure!(!configs.is_empty(), NAME, "no configuration suits this problem");
        Ok(configs)
    }

    fn kernel(&self, config: Config) -> Result<&Kernel<Parameters<T, A, B, R>>> {
        self.merged.get(config, || {
            ensure!(
                config.reads == Reads::Elements && config.splits == 1,
                NAME,
                "{config}: merged views are read in elements, and all of K"
            );
            contract::compile(&self.device, &self.tensors, self.orders(), self.model()?.check(config)?)
        })
    }
}

fn get_or_try<K>(slot: &OnceLock<K>, make: impl FnOnce() -> Result<K>) -> Result<&K> {
    match slot.get() {
        Some(made) => Ok(made),
        None => make().map(|made| slot.get_or_init(|| made)),
    }
}

impl<T: Factor, const A: usize, const B: usize, const R: usize> fmt::Debug for Contraction<T, A, B, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Contraction")
            .field("device", &self.device)
            .field("tensors", &self.tensors)
            .finish_non_exhaustive()
    }
}
