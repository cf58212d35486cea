//! A GEMM as an [`Operator`]: the kernels that a run launches, and the workspace between them.

use std::sync::Arc;

use warploom_runtime::lang::Order;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::{Binder, Device, Result};

use super::arguments::{Args, Factors, Layout};
use super::compose::piece_shape;
use super::heuristic::{Class, Heuristic};
use super::kernels::{KernelId, Kernels, group_table_shape};
use super::matrices::Strided;
use super::{Config, NAME};
use crate::quantized::Activations;
use crate::{Launcher, Operand, Operator};

/// A GEMM of any types.
pub(crate) struct GemmOperator {
    /// How the names of its problems start.
    pub(super) name: String,
    pub(super) layout: Layout,
    pub(super) heuristic: Heuristic,
    pub(super) kernels: Arc<dyn Kernels>,
}

impl Operator for GemmOperator {
    type Args<'a> = Args<'a>;
    type Class = Class;
    type Config = Config;

    fn name(&self) -> &'static str {
        NAME
    }

    fn problem(&self) -> String {
        self.name.clone()
    }

    fn class_name(&self, class: &Class) -> String {
        class.to_string()
    }

    #[inline]
    fn classify(&self, args: &Args) -> Result<Class> {
        Ok(self.layout.class(&args.factors, args.aligned))
    }

    fn default_config(&self, class: &Class, _: &Device) -> Result<Config> {
        self.heuristic.choose(class)
    }

    fn candidates(&self, class: &Class, _: &Device) -> Result<Vec<Config>> {
        self.heuristic.candidates(class)
    }

    fn check(&self, _: &Class, config: Config) -> Result<Config> {
        self.heuristic.check(config)
    }

    fn tensors<'a>(&self, args: &'a mut Args) -> Vec<Operand<'a>> {
        let [a, b] = args.factors.matrices;
        // A may be in another operator's workspace, which is borrowed for writing.
        let factors = [a, b]
            .into_iter()
            .filter_map(|matrices| matrices.distinct().operand())
            .map(Operand::read_only);
        args.out
            .distinct()
            .operand()
            .into_iter()
            .chain(factors)
            .chain(Operand::among(&args.inputs))
            .collect()
    }

    #[inline]
    fn launch(
        &self,
        launcher: &mut Launcher,
        _: &Class,
        config: &Config,
        args: &mut Args,
    ) -> Result<()> {
        match self.layout.epilogue.totals {
            [0, 0] => self.multiply(launcher, config, args, &[]),
            _ => self.multiply_with_totals(launcher, config, args),
        }
    }
}

/// That of a grouped GEMM's tiles.
pub(super) fn room_for_table<'w>(
    launcher: &mut Launcher<'_, 'w>,
    config: Config,
    factors: &Factors,
) -> Result<Strided<'w, 2>> {
    let shape = group_table_shape(factors.m, factors.batches, config);
    Strided::in_workspace(launcher, Type::U32, shape)
}

impl GemmOperator {
    fn multiply_with_totals(
        &self,
        launcher: &mut Launcher,
        config: &Config,
        args: &Args,
    ) -> Result<()> {
        let mut subtotals = [Strided::placeholder(Type::F32, [0; 3]); 2];
        for axis in (0..2).filter(|&axis| self.layout.epilogue.totals[axis] > 0) {
            subtotals[axis] = self.subtotals(launcher, config, args, axis)?;
        }
        self.multiply(launcher, config, args, &subtotals)?;
        if args.factors.batches == 0 {
            return Ok(());
        }
        self.launch_kernel(launcher, KernelId::Totals, &mut |binder| {
            args.inputs.bind_to(binder);
            subtotals
                .iter()
                .for_each(|subtotals| subtotals.bind(binder));
            binder.scalar(args.factors.batches as u32);
        })
    }

    /// `bind` adds the arguments that the [`KernelId`] lists.
    #[inline]
    fn launch_kernel<'a>(
        &self,
        launcher: &mut Launcher,
        id: KernelId,
        bind: &mut dyn FnMut(&mut Binder<'a>),
    ) -> Result<()> {
        let bind = &mut |binder: &mut Binder<'a>| {
            bind(binder);
            Ok(())
        };
        // SAFETY: the language checks every access against the kernel's parameters, and `Args` were
        // bound for those.
        unsafe { launcher.launch_ir(id, &|target| self.kernels.trace(id, target), bind) }
    }

    /// Room for each epilogue piece's totals of rows, or of columns: `[batches · totals, pieces
    /// along a line, lines]`.
    fn subtotals<'w>(
        &self,
        launcher: &mut Launcher<'_, 'w>,
        config: &Config,
        args: &Args,
        axis: usize,
    ) -> Result<Strided<'w, 3>> {
        let epilogue = &self.layout.epilogue;
        let extents = args.out.matrix();
        let piece = piece_shape(config, epilogue.gates, epilogue.output);
        let pieces = extents[1 - axis].div_ceil(piece[1 - axis] as usize);
        let shape = [
            args.factors.batches * epilogue.totals[axis] as usize,
            pieces,
            extents[axis],
        ];
        Strided::in_workspace(launcher, Type::F32, shape)
    }

    /// The table of a grouped GEMM's tiles, from the sizes of its groups.
    fn group_table<'a, 'w: 'a>(
        &self,
        launcher: &mut Launcher<'_, 'w>,
        config: Config,
        args: &'a Args,
        sizes: &Strided<1>,
    ) -> Result<Strided<'a, 2>> {
        if let Some((height, table)) = args.table
            && height == config.cluster_rows()
        {
            return Ok(table);
        }
        let (m, table) = (
            args.factors.m,
            room_for_table(launcher, config, &args.factors)?,
        );
        self.launch_kernel(launcher, KernelId::GroupTable, &mut |binder| {
            sizes.bind(binder);
            binder.scalar(m as u32).scalar(config.cluster_rows());
            table.bind(binder);
        })?;
        Ok(table)
    }

    /// A copy of A whose columns are in the order of the weights'.
    fn reorder<'w>(
        &self,
        launcher: &mut Launcher<'_, 'w>,
        args: &Args,
        a: Strided<3>,
    ) -> Result<Strided<'w, 3>> {
        let sorted = Strided::in_workspace(launcher, a.ty, a.distinct().shape)?;
        self.launch_kernel(launcher, KernelId::Reorder, &mut |binder| {
            a.distinct().bind(binder);
            args.scales.bind_to(binder);
            sorted.bind(binder);
        })?;
        sorted.for_batches("the copy", args.factors.batches)
    }

    /// A's quantised copy, and for 8 bits the scales of its rows.
    fn quantize<'w>(
        &self,
        launcher: &mut Launcher<'_, 'w>,
        activations: Activations,
        a: Strided<3>,
    ) -> Result<(Strided<'w, 3>, Option<Strided<'w, 2>>)> {
        let [batches, m, _] = a.distinct().shape;
        let ty = activations.factor().unwrap_or(a.ty);
        let copy = Strided::in_workspace(launcher, ty, [batches, m, self.layout.problem.k])?;
        let room = |_| Strided::in_workspace(launcher, Type::F32, [batches, m]);
        let scales = activations.factor().map(room).transpose()?;
        self.launch_kernel(launcher, KernelId::Quantize(activations), &mut |binder| {
            a.distinct().bind(binder);
            copy.bind(binder);
            scales.iter().for_each(|scales| scales.bind(binder));
        })?;
        Ok((copy.for_batches("the copy", a.shape[0])?, scales))
    }

    /// A and B, with packed copies in place of those that need them.
    fn pack<'a, 'w: 'a>(
        &self,
        launcher: &mut Launcher<'_, 'w>,
        factors: &Factors<'a>,
    ) -> Result<[Strided<'a, 3>; 2]> {
        let mut copy = |operand: usize| {
            Strided::in_workspace(
                launcher,
                self.layout.types[operand],
                factors.packed[operand].unwrap_or([0; 3]),
            )
        };
        let copies = [copy(0)?, copy(1)?];
        self.launch_kernel(launcher, KernelId::Pack, &mut |binder| {
            for (original, copy) in factors.matrices.iter().zip(&copies) {
                original.distinct().bind(binder);
                copy.bind(binder);
            }
        })?;
        let readable = |operand: usize| match factors.packed[operand] {
            Some(_) => copies[operand].for_batches("the copy", factors.batches),
            None => Ok(factors.matrices[operand]),
        };
        Ok([readable(0)?, readable(1)?])
    }

    #[inline]
    fn multiply(
        &self,
        launcher: &mut Launcher,
        &config: &Config,
        args: &Args,
        subtotals: &[Strided<3>],
    ) -> Result<()> {
        if args.out.shape.contains(&0) {
            return Ok(());
        }
        let Layout {
            problem,
            orders,
            epilogue,
            ..
        } = &self.layout;
        let table = match &args.sizes {
            Some(sizes) => Some(self.group_table(launcher, config, args, sizes)?),
            None => None,
        };
        let factors = &args.factors;
        let is_in_place = factors.packed == [None; 2] || Some(config.reads()) <= factors.in_place;
        let Layout {
            reorders,
            activations,
            ..
        } = self.layout;
        let to_mx = activations.filter(|it| it.factor().is_none());
        // Reordering takes A at any strides.
        let mut matrices = match is_in_place || reorders && to_mx.is_none() {
            true => factors.matrices,
            false => self.pack(launcher, factors)?,
        };
        // MX's blocks are of the columns as they are given.
        if let Some(to_mx) = to_mx {
            (matrices[0], _) = self.quantize(launcher, to_mx, matrices[0])?;
        }
        if reorders {
            matrices[0] = self.reorder(launcher, args, matrices[0])?;
        }
        let to_narrow = activations.filter(|_| to_mx.is_none());
        let narrow = to_narrow
            .map(|to| self.quantize(launcher, to, matrices[0]))
            .transpose()?;
        let bind_narrow = |binder: &mut _| {
            if let Some((codes, Some(scales))) = &narrow {
                codes.bind(binder);
                scales.bind(binder);
            }
        };
        let bind_operands = |binder: &mut _| {
            for (matrices, order) in matrices.iter().zip(orders) {
                match order {
                    Order::RowMajor => matrices.bind(binder),
                    Order::ColumnMajor => matrices.t_if(true).bind(binder),
                }
            }
            args.scales.bind_to(binder);
            binder.scalar(problem.k as u32);
        };
        let bind_results = |binder: &mut _| {
            args.inputs.bind_to(binder);
            args.out.bind(binder);
            subtotals
                .iter()
                .for_each(|subtotals| subtotals.bind(binder));
        };

        if config.split_k == 1 {
            return self.launch_kernel(
                launcher,
                KernelId::Fused {
                    config,
                    aligned: args.aligned,
                },
                &mut |binder| {
                    bind_operands(binder);
                    bind_results(binder);
                    table.iter().for_each(|table| table.bind(binder));
                    bind_narrow(binder);
                },
            );
        }
        let shape = [
            args.factors.batches,
            config.split_k as usize,
            args.factors.m,
            problem.n.next_multiple_of(4),
        ];
        let partials = Strided::in_workspace(launcher, epilogue.sum, shape)?;
        // The kernel takes the number of slices from the shape of the partial sums.
        self.launch_kernel(
            launcher,
            KernelId::SplitK(Config {
                split_k: 1,
                ..config
            }),
            &mut |binder| {
                bind_operands(binder);
                partials.bind(binder);
                bind_narrow(binder);
            },
        )?;
        self.launch_kernel(
            launcher,
            KernelId::ReduceSplitK {
                aligned: args.aligned,
            },
            &mut |binder| {
                partials.bind(binder);
                bind_results(binder);
            },
        )
    }
}
