//! Textures and surfaces on either device, and their binding to a kernel's parameters.

use crate::argument::Held;
use crate::cuda::{
    AddressMode, ArrayShape, Channel, Filter, ReadMode, Resource, ResourceKind, Sampler, Texel, TextureDescription,
};
use crate::image::Storage;
use crate::lang::ir::{Geometry, Type};
use crate::lang::texture::{self, Sampled};
use crate::lang::{Element, SurfaceInOut, TextureIn};
use crate::view::Elements;
use crate::{Argument, Binder, Image, Result, Tensor, cuda, ensure, sim};

/// Texels, and a way to sample them: what a kernel's [`TextureIn`] takes. It keeps them alive, and sees later writes.
#[derive(Clone, Debug)]
pub struct Texture<T> {
    object: Object<cuda::Texture<T>>,
    description: TextureDescription,
}

/// An image that kernels read and write by texel: what a kernel's [`SurfaceInOut`] takes. It keeps the image alive.
#[derive(Debug)]
pub struct Surface<T> {
    object: Object<cuda::Surface<T>>,
    description: TextureDescription,
}

#[derive(Clone, Debug)]
enum Object<G> {
    Gpu(G),
    Simulated(sim::Memory),
}

fn describe<T: Texel>(kind: ResourceKind, shape: ArrayShape, levels: usize, sampler: Sampler) -> TextureDescription {
    TextureDescription { kind, format: T::FORMAT, shape, levels: levels as u32, gather: false, sampler }
}

fn geometry(description: &TextureDescription) -> Geometry {
    match description.shape {
        _ if description.kind == ResourceKind::Linear => Geometry::Linear,
        ArrayShape::D1 { .. } => Geometry::D1,
        ArrayShape::D2 { .. } => Geometry::D2,
        ArrayShape::D3 { .. } => Geometry::D3,
        ArrayShape::Layered1 { .. } => Geometry::Layered1,
        ArrayShape::Layered2 { .. } => Geometry::Layered2,
        ArrayShape::Cubemap { .. } => Geometry::Cubemap,
        ArrayShape::LayeredCubemap { .. } => Geometry::LayeredCubemap,
    }
}

fn channel_type(description: &TextureDescription) -> Type {
    match description.format.channel {
        Channel::U8 => Type::U8,
        Channel::U16 => Type::U16,
        Channel::U32 => Type::U32,
        Channel::I8 => Type::I8,
        Channel::I16 => Type::I16,
        Channel::I32 => Type::I32,
        Channel::F16 => Type::F16,
        Channel::F32 => Type::F32,
    }
}

fn simulate<G>(description: &TextureDescription, levels: Vec<sim::Texels>) -> Result<Object<G>> {
    description.validate()?;
    ensure!(description.shape.texels() > 0, "texture", "{:?} has no texels", description.shape);
    let Sampler { address, filter, mipmap_filter, read, normalized_coordinates, border } = description.sampler;
    let sampling = sim::Sampling {
        address: address.map(|mode| match mode {
            AddressMode::Clamp => sim::AddressMode::Clamp,
            AddressMode::Border => sim::AddressMode::Border,
            AddressMode::Wrap => sim::AddressMode::Wrap,
            AddressMode::Mirror => sim::AddressMode::Mirror,
        }),
        blends_texels: filter == Filter::Linear,
        blends_levels: mipmap_filter == Filter::Linear,
        scales_integers: read == ReadMode::NormalizedFloat,
        normalized_coordinates,
        border,
    };
    let (channel, channels) = (channel_type(description), description.format.channels as usize);
    Ok(Object::Simulated(
        sim::Texture { geometry: geometry(description), channel, channels, levels, sampling }.into_object()?,
    ))
}

impl<T: Texel> Image<T> {
    /// A texture of it. Modes that do not go together are refused.
    pub fn texture(&self, sampler: Sampler) -> Result<Texture<T>> {
        match &self.storage {
            Storage::Array(array) => Ok(cuda::Texture::new(Resource::Array(array), sampler)?.into()),
            Storage::Mipmapped(array) => Ok(cuda::Texture::new(Resource::Mipmapped(array), sampler)?.into()),
            Storage::Simulated(levels, _) => {
                let kind = if levels.len() > 1 { ResourceKind::Mipmapped } else { ResourceKind::Array };
                let description = describe::<T>(kind, self.shape(), levels.len(), sampler);
                Ok(Texture { object: simulate(&description, levels.clone())?, description })
            }
        }
    }

    /// A surface of it, if it has no mipmaps.
    pub fn surface(&mut self) -> Result<Surface<T>> {
        let description = describe::<T>(ResourceKind::Array, self.shape(), 1, Sampler::default());
        match &mut self.storage {
            Storage::Array(array) => Ok(cuda::Surface::new(array)?.into()),
            Storage::Simulated(levels, _) if levels.len() == 1 => {
                Ok(Surface { object: simulate(&description, levels.clone())?, description })
            }
            _ => Err(crate::Error::invalid("surface", "the image has mipmaps")),
        }
    }
}

impl<T: Element + Texel> Tensor<T> {
    /// A linear texture of its elements.
    pub fn texture(&self, read: ReadMode) -> Result<Texture<T>> {
        let (sampler, width) = (Sampler { read, ..Sampler::default() }, self.len());
        match self.view().elements {
            Elements::Gpu(buffer) => Ok(cuda::Texture::new(Resource::Linear(buffer), sampler)?.into()),
            Elements::Simulated(memory) => {
                let description = describe::<T>(ResourceKind::Linear, ArrayShape::D1 { width }, 1, sampler);
                Ok(Texture {
                    object: simulate(
                        &description,
                        vec![sim::Texels { memory: memory.clone(), extent: [width, 1, 1] }],
                    )?,
                    description,
                })
            }
        }
    }
}

impl<T: Texel> From<cuda::Texture<T>> for Texture<T> {
    fn from(texture: cuda::Texture<T>) -> Self {
        Self { description: *texture.description(), object: Object::Gpu(texture) }
    }
}

impl<T: Texel> From<cuda::Surface<T>> for Surface<T> {
    fn from(surface: cuda::Surface<T>) -> Self {
        Self {
            description: describe::<T>(ResourceKind::Array, surface.shape(), 1, Sampler::default()),
            object: Object::Gpu(surface),
        }
    }
}

impl<'a> Binder<'a> {
    fn object<G: cuda::KeepAlive>(
        &mut self,
        object: &'a Object<G>,
        description: &TextureDescription,
        gives: Type,
        on_gpu: impl FnOnce(&'a G) -> (u64, cuda::Access<'a>),
    ) {
        let (handle, held) = match object {
            Object::Gpu(object) => {
                self.keep_alive.push(object);
                let (handle, access) = on_gpu(object);
                (handle, Held::Gpu(access))
            }
            Object::Simulated(memory) => (memory.address(), Held::Simulated(memory)),
        };
        self.held.push(held);
        self.scalars.extend([handle, geometry(description) as u64, gives as u64, description.format.channels.into()]);
        self.scalars.extend(description.shape.extent().map(|side| side as u64));
    }
}

// SAFETY: it binds what a texture declares, and the launch checks its geometry and type.
unsafe impl<'a, 'b: 'a, T: Texel, S: Sampled, const N: usize, G: texture::Geometry> Argument<'a, TextureIn<S, N, G>>
    for &'b Texture<T>
{
    fn bind(self, binder: &mut Binder<'a>) {
        let gives = if self.description.gives_floats() { Type::F32 } else { channel_type(&self.description).widened() };
        binder.object(&self.object, &self.description, gives, |texture| (texture.raw(), texture.allocation().read()));
    }
}

macro_rules! surfaces {
    ($($texel:ty: $channels:literal),*) => {$(
        // SAFETY: it binds what a surface declares, for writing, and the launch checks its geometry.
        unsafe impl<'a, 'b: 'a, T: Element, G: texture::Geometry> Argument<'a, SurfaceInOut<T, $channels, G>> for &'b mut Surface<$texel> {
            fn bind(self, binder: &mut Binder<'a>) {
                binder.object(&self.object, &self.description, T::TYPE, |surface| (surface.raw(), surface.allocation().write()));
            }
        }
    )*};
}

surfaces!(T: 1, [T; 2]: 2, [T; 4]: 4);
