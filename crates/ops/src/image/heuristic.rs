//! Which tiles suit a pixel kernel.
//!
//! A tile is first made of whole vectors and whole periods. It then grows, to spread the cost of its
//! indices and to keep more loads in flight, until its registers run short.

use super::batch::{Contiguous, Storage};
use super::config::MAX_PIXELS;
use super::operator::Class;
use super::{Config, VECTOR_BYTES, lcm};

const THREADS: u32 = 256;
/// A tile stops growing at so many outputs,
const OUTPUTS: u32 = 32;
/// or at so many registers of loads.
const LOAD_REGISTERS: u32 = 72;
/// With more than so many it could spill, and has fewer channels.
const MAX_LOAD_REGISTERS: u32 = 160;

/// How the outputs along an axis read the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Footprint {
    /// How they repeat, if the kernel knows that.
    pub(crate) period: Option<Period>,
    /// The inputs that one output reads.
    pub(crate) taps: u32,
}

/// After so many outputs the same taps come again, so many inputs further on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Period {
    pub(crate) outputs: u32,
    pub(crate) inputs: u32,
}

impl Footprint {
    /// Each output reads the input at its own place.
    pub(crate) const POINT: Self = Self {
        period: Some(Period {
            outputs: 1,
            inputs: 1,
        }),
        taps: 1,
    };

    /// All outputs loop over the same inputs, one at a time.
    pub(super) const SHARED: Self = Self {
        period: Some(Period {
            outputs: 1,
            inputs: 0,
        }),
        taps: 1,
    };

    /// Each output loops over inputs of its own, so many at a time.
    pub(crate) const fn looped(taps: u32) -> Self {
        Self { period: None, taps }
    }

    /// The inputs that so many neighbouring outputs load.
    fn loads(self, outputs: u32) -> u32 {
        let apart = outputs.saturating_mul(self.taps);
        match self.period {
            Some(period) if outputs.is_multiple_of(period.outputs) => {
                let advance = (outputs - 1).saturating_mul(period.inputs);
                apart.min(advance.div_ceil(period.outputs).saturating_add(self.taps))
            }
            _ => apart,
        }
    }

    /// The fewest outputs that have constant taps.
    fn unit(self) -> u32 {
        self.period.map_or(1, |period| period.outputs)
    }

    /// The period, if neighbouring outputs leave no input between them unread.
    fn dense_period(self) -> Option<Period> {
        self.period
            .filter(|period| period.inputs <= period.outputs.saturating_mul(self.taps))
    }
}

impl Class {
    /// Those worth timing. The first is the default.
    pub(super) fn candidates(&self) -> Vec<Config> {
        let default = self.default_config();
        let mut all = vec![default];
        all.extend([128, 512].map(|threads| Config { threads, ..default }));
        let scaled = |count: u32| [count, count * 2, count / 2];
        let [deep, high, wide] = default.pixels;
        for channels in scaled(default.channels) {
            for rows in scaled(high) {
                all.extend(scaled(wide).map(|columns| Config {
                    threads: THREADS,
                    channels,
                    pixels: [deep, rows, columns],
                }));
            }
        }
        let [_, rows, columns] = self.footprints.map(Footprint::unit);
        let is_useful = |config: &Config| {
            let changes_both = config.channels != default.channels && config.pixels[2] != wide;
            (1..=self.max_channels.next_power_of_two()).contains(&config.channels)
                && (1..=MAX_PIXELS).contains(&config.pixel_count())
                && (config.pixels[1] == high
                    || self.axes > 1 && config.pixels[1].is_multiple_of(rows))
                && (config.pixels[2] == wide || config.pixels[2].is_multiple_of(columns))
                && !changes_both
                && self.outputs(*config) <= 2 * self.outputs(default).max(OUTPUTS)
                && self.load_registers(*config)
                    <= self.load_registers(default).max(MAX_LOAD_REGISTERS)
        };
        all.retain(is_useful);
        all
    }

    fn default_config(&self) -> Config {
        let mut config = self.smallest_config();
        let has_whole_vectors = self.channel_vector() * self.element_bytes == VECTOR_BYTES;
        // Outputs that each have loops of their own share nothing, and may be few, as in a global pooling.
        let is_looped = self.footprints == [Footprint::looped(1); 3];
        if self.footprints[1] == Footprint::SHARED {
            // Each row of a tile takes one more step of the loop, rather than a window's height more.
            config.pixels[1] = (2 * OUTPUTS / self.outputs(config)).clamp(1, 4);
        }
        if is_looped {
            return config;
        }
        // Rows come first while they share loads. Channels share none, but all of the indices.
        let shares_rows = self.footprints[1].loads(2 * config.pixels[1])
            < 2 * self.footprints[1].loads(config.pixels[1]);
        // Only a resizing has weights that more outputs would share.
        let most_outputs = if self.slides.is_some() {
            OUTPUTS / 2
        } else {
            OUTPUTS
        };
        let mut grow = |double: fn(&mut Config), is_wanted: &dyn Fn(Config) -> bool| loop {
            let mut larger = config;
            double(&mut larger);
            let fits = self.outputs(larger) <= most_outputs
                && self.load_registers(larger) <= LOAD_REGISTERS;
            if !fits || !is_wanted(larger) {
                break;
            }
            config = larger;
        };
        if has_whole_vectors && !self.spreads_taps {
            // Such a tile gains by growing only if that spares a third of its loads. With indices it
            // has no registers left.
            let spares_loads = |axis: usize, config: Config| {
                let pixels = config.pixels[axis];
                let [half, whole] = [pixels / 2, pixels].map(|it| self.footprints[axis].loads(it));
                self.storage.indices.is_none() && pixels == 2 && whole <= half.saturating_mul(4) / 3
            };
            grow(|config| config.pixels[1] *= 2, &|config| {
                spares_loads(1, config)
            });
            grow(|config| config.pixels[2] *= 2, &|config| {
                spares_loads(2, config)
            });
            return config;
        }
        grow(|config| config.pixels[1] *= 2, &|config| {
            self.axes > 1 && shares_rows && config.pixels[1] <= 4
        });
        grow(|config| config.channels *= 2, &|config| {
            config.channels <= self.max_channels.next_power_of_two()
        });
        grow(|config| config.pixels[1] *= 2, &|config| {
            self.axes > 1 && config.pixels[1] <= 4
        });
        // Where neighbouring threads have other channels, more columns cost no coalescing.
        let is_along_channels = self.spreads_taps
            || self.storage.output.contiguous == Contiguous::Channels && !self.along_width;
        grow(|config| config.pixels[2] *= 2, &|config| {
            is_along_channels && config.pixels[2] <= 4
        });
        config
    }

    /// The smallest tile of whole vectors and whole periods.
    fn smallest_config(&self) -> Config {
        let mut pixels = self.footprints.map(Footprint::unit);
        let channels = match self.storage.output.contiguous {
            Contiguous::Interleaved(channels) => channels.next_power_of_two(),
            // Where neighbouring threads have other pixels, each fills a sector of memory.
            _ if self.along_width && self.channel_vector() > 1 => 2 * self.channel_vector(),
            _ => self.channel_vector(),
        };
        if self.channel_vector() == 1 {
            pixels[2] = lcm(pixels[2], self.vector_columns());
        }
        let mut config = Config {
            threads: THREADS,
            channels: channels.min(self.max_channels.next_power_of_two()),
            pixels,
        };
        for axis in 0..3 {
            if self.outputs(config) > MAX_PIXELS {
                config.pixels[axis] = 1;
            }
        }
        while config.channels > 1 && self.load_registers(config) > MAX_LOAD_REGISTERS {
            config.channels /= 2;
        }
        config
    }

    /// The widest vector of channels in the input or the output.
    fn channel_vector(&self) -> u32 {
        let vector = |storage: Storage| match storage.contiguous {
            Contiguous::Channels => storage.vector,
            _ => 1,
        };
        vector(self.storage.input).max(vector(self.storage.output))
    }

    /// The columns that a thread stores together. The more they are, the further apart are the loads
    /// of neighbouring threads, which only whole vectors make up for.
    fn vector_columns(&self) -> u32 {
        let stored = self.storage.output.columns();
        let loaded = self.storage.input.columns();
        let most = match self.footprints[2].dense_period() {
            Some(period) => (2 * loaded * period.outputs / period.inputs).max(1),
            None => 1,
        };
        stored.min((1 << most.ilog2()).max(4 / self.element_bytes))
    }

    fn outputs(&self, config: Config) -> u32 {
        self.tile_channels(config) * config.pixel_count()
    }

    fn load_registers(&self, config: Config) -> u32 {
        let loads = [0, 1, 2].map(|axis| self.footprints[axis].loads(config.pixels[axis]));
        let elements = loads
            .into_iter()
            .fold(self.tile_channels(config), u32::saturating_mul);
        let input = self.storage.input;
        let has_vectors = input.contiguous == Contiguous::Channels
            || config.pixels[2] > 1 && self.footprints[2].dense_period().is_some();
        let vector = if has_vectors { input.vector } else { 1 };
        let per_register = (4 / self.element_bytes).clamp(1, vector);
        (elements / per_register).saturating_mul(self.element_bytes.div_ceil(4))
    }
}
