//! HIP's twin of each call that streams, buffers, events and graphs make. The flags and the statuses
//! that they use have CUDA's numbers.

use std::ffi::{c_uint, c_void};
use std::ptr;

use warploom_cuda::Driver;
use warploom_sys::driver::*;
use warploom_sys::hip::{self, hipMemPoolProps};

use crate::Result;
use crate::error::invalid;

#[derive(Debug)]
pub(crate) struct Hip;

/// Defines each method as one call.
macro_rules! twins {
    ($($name:ident($($parameter:ident: $type:ty),*) => $twin:ident($($argument:expr),*);)*) => {$(
        unsafe fn $name(&self, $($parameter: $type),*) -> Result<()> {
            // SAFETY: the twin asks of its arguments what the caller has promised.
            unsafe { call!($twin($($argument),*)) }
        }
    )*};
}

fn pointer(address: CUdeviceptr) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

// SAFETY: each twin does what CUDA's call does, on handles and addresses of HIP's own.
unsafe impl Driver for Hip {
    fn select(&self, ordinal: usize) -> Result<usize> {
        // SAFETY: the call only writes its output.
        let previous = unsafe { get!(hipGetDevice(_)) }.map(|device: i32| device as usize)?;
        if previous != ordinal {
            // SAFETY: HIP checks the ordinal.
            unsafe { call!(hipSetDevice(ordinal as i32)) }?;
        }
        Ok(previous)
    }

    twins! {
        cuCtxSynchronize() => hipDeviceSynchronize();

        cuStreamCreate(stream: *mut CUstream, flags: c_uint) => hipStreamCreateWithFlags(stream.cast(), flags);
        cuStreamDestroy_v2(stream: CUstream) => hipStreamDestroy(stream.cast());
        cuStreamQuery(stream: CUstream) => hipStreamQuery(stream.cast());
        cuStreamSynchronize(stream: CUstream) => hipStreamSynchronize(stream.cast());
        cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint)
            => hipStreamWaitEvent(stream.cast(), event.cast(), flags);

        cuEventCreate(event: *mut CUevent, flags: c_uint) => hipEventCreateWithFlags(event.cast(), flags);
        cuEventDestroy_v2(event: CUevent) => hipEventDestroy(event.cast());
        cuEventRecord(event: CUevent, stream: CUstream) => hipEventRecord(event.cast(), stream.cast());
        cuEventQuery(event: CUevent) => hipEventQuery(event.cast());
        cuEventSynchronize(event: CUevent) => hipEventSynchronize(event.cast());
        cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent)
            => hipEventElapsedTime(milliseconds, start.cast(), end.cast());

        cuMemPoolSetAttribute(pool: CUmemoryPool, which: CUmemPool_attribute, value: *mut c_void)
            => hipMemPoolSetAttribute(pool.cast(), which.0, value);
        cuMemPoolDestroy(pool: CUmemoryPool) => hipMemPoolDestroy(pool.cast());
        cuMemAllocFromPoolAsync(address: *mut CUdeviceptr, bytes: usize, pool: CUmemoryPool, stream: CUstream)
            => hipMallocFromPoolAsync(address.cast(), bytes, pool.cast(), stream.cast());
        cuMemFreeAsync(address: CUdeviceptr, stream: CUstream) => hipFreeAsync(pointer(address), stream.cast());
        cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize) => hipMalloc(address.cast(), bytes);
        cuMemFree_v2(address: CUdeviceptr) => hipFree(pointer(address));
        // An environment variable can make the default one whose writes the host does not see.
        cuMemHostAlloc(host: *mut *mut c_void, bytes: usize, flags: c_uint)
            => hipHostMalloc(host, bytes, flags | hip::hipHostMallocCoherent);
        cuMemHostGetDevicePointer_v2(address: *mut CUdeviceptr, host: *mut c_void, flags: c_uint)
            => hipHostGetDevicePointer(address.cast(), host, flags);
        cuMemFreeHost(host: *mut c_void) => hipHostFree(host);

        cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream)
            => hipMemcpyHtoDAsync(pointer(to), from, bytes, stream.cast());
        cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream)
            => hipMemcpyDtoHAsync(to, pointer(from), bytes, stream.cast());
        cuMemsetD8Async(to: CUdeviceptr, value: u8, bytes: usize, stream: CUstream)
            => hipMemsetD8Async(pointer(to), value, bytes, stream.cast());

        cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode) => hipStreamBeginCapture(stream.cast(), mode.0);
        cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph) => hipStreamEndCapture(stream.cast(), graph.cast());
        cuGraphDestroy(graph: CUgraph) => hipGraphDestroy(graph.cast());
        cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64)
            => hipGraphInstantiateWithFlags(executable.cast(), graph.cast(), flags);
        cuGraphLaunch(executable: CUgraphExec, stream: CUstream) => hipGraphLaunch(executable.cast(), stream.cast());
        cuGraphExecDestroy(executable: CUgraphExec) => hipGraphExecDestroy(executable.cast());
    }

    unsafe fn cuMemPoolCreate(
        &self,
        pool: *mut CUmemoryPool,
        _: *const CUmemPoolProps,
    ) -> Result<()> {
        // SAFETY: the calls only write their outputs. A context makes its pool while it is current.
        unsafe {
            let properties = hipMemPoolProps::on_device(get!(hipGetDevice(_))?);
            call!(hipMemPoolCreate(pool.cast(), &properties))
        }
    }

    unsafe fn cuMemcpy3DAsync_v2(
        &self,
        copy: *const CUDA_MEMCPY3D,
        stream: CUstream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let copy = unsafe { &*copy };
        const HOST: CUmemorytype = CUmemorytype::CU_MEMORYTYPE_HOST;
        const DEVICE: CUmemorytype = CUmemorytype::CU_MEMORYTYPE_DEVICE;
        let (from, to, kind) = match (copy.srcMemoryType, copy.dstMemoryType, copy.Depth) {
            (DEVICE, HOST, 1) => (
                pointer(copy.srcDevice).cast_const(),
                copy.dstHost,
                hip::hipMemcpyDeviceToHost,
            ),
            (HOST, DEVICE, 1) => (
                copy.srcHost,
                pointer(copy.dstDevice),
                hip::hipMemcpyHostToDevice,
            ),
            _ => {
                let reason = "on AMD's GPUs a box must be one plane, and go to or from the host";
                return Err(invalid("copy", reason.into()));
            }
        };
        // SAFETY: the caller answers for both sides. Only an array's box has a corner.
        unsafe {
            call!(hipMemcpy2DAsync(
                to,
                copy.dstPitch,
                from,
                copy.srcPitch,
                copy.WidthInBytes,
                copy.Height,
                kind,
                stream.cast(),
            ))
        }
    }
}
