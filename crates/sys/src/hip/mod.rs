//! The part of HIP that Warploom's runtime uses, under AMD's names.
//!
//! It is written by hand, from `hip_runtime_api.h` of ROCm 6.2. Every handle is a plain pointer.

#![allow(missing_docs, nonstandard_style, clippy::too_many_arguments)]

use std::ffi::*;
use std::sync::OnceLock;

use crate::library::ROCM;
use crate::{Library, LoadError, Version};

/// HIP's runtime.
pub static LIBRARY: Library = Library {
    name: "HIP",
    files: &["libamdhip64.so.7", "libamdhip64.so.6"],
    product: ROCM,
    packages: &[],
    landmark: "hipInit",
    needs: &[],
    companions: &[],
    symbol_suffixes: &[],
    version,
    loaded: OnceLock::new(),
};

fn version() -> Result<Version, LoadError> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    LIBRARY.check_version_call(unsafe { hipRuntimeGetVersion(&mut version) }?)?;
    let version = version.cast_unsigned();
    Ok(Version::new(version / 10_000_000, version / 100_000 % 100))
}

enumeration! { hipError_t: c_uint;
    hipSuccess = 0,
    hipErrorInvalidValue = 1,
    hipErrorOutOfMemory = 2,
    hipErrorNotInitialized = 3,
    hipErrorDeinitialized = 4,
    hipErrorInvalidConfiguration = 9,
    hipErrorInvalidPitchValue = 12,
    hipErrorInvalidDevicePointer = 17,
    hipErrorInsufficientDriver = 35,
    hipErrorInvalidDeviceFunction = 98,
    hipErrorNoDevice = 100,
    hipErrorInvalidDevice = 101,
    hipErrorInvalidImage = 200,
    hipErrorInvalidContext = 201,
    hipErrorNoBinaryForGpu = 209,
    hipErrorECCNotCorrectable = 214,
    hipErrorInvalidKernelFile = 218,
    hipErrorSharedObjectInitFailed = 303,
    hipErrorOperatingSystem = 304,
    hipErrorInvalidHandle = 400,
    hipErrorIllegalState = 401,
    hipErrorNotFound = 500,
    hipErrorNotReady = 600,
    hipErrorIllegalAddress = 700,
    hipErrorLaunchOutOfResources = 701,
    hipErrorLaunchTimeOut = 702,
    hipErrorContextIsDestroyed = 709,
    hipErrorLaunchFailure = 719,
    hipErrorCooperativeLaunchTooLarge = 720,
    hipErrorNotSupported = 801,
    hipErrorStreamCaptureUnsupported = 900,
    hipErrorStreamCaptureInvalidated = 901,
    hipErrorStreamCaptureIsolation = 905,
    hipErrorCapturedEvent = 907,
    hipErrorUnknown = 999,
}

enumeration! { hipDeviceAttribute_t: c_uint;
    hipDeviceAttributeClockRate = 5,
    hipDeviceAttributeCooperativeLaunch = 10,
    hipDeviceAttributeL2CacheSize = 19,
    hipDeviceAttributeMultiprocessorCount = 63,
    hipDeviceAttributeMemoryPoolsSupported = 88,
    hipDeviceAttributeWallClockRate = 10017,
}

pub const hipHostMallocCoherent: c_uint = 0x4000_0000;
pub const hipMemcpyHostToDevice: c_uint = 1;
pub const hipMemcpyDeviceToHost: c_uint = 2;

type Handle = *mut c_void;

/// Only some of its fields have names here.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct hipDeviceProp_tR0600 {
    pub name: [u8; 256],
    _identities: [u8; 32],
    pub totalGlobalMem: usize,
    _limits: [u8; 864],
    pub gcnArchName: [u8; 256],
    _rest: [u8; 56],
}

layout!(
    hipDeviceProp_tR0600,
    size = 1472,
    align = 8,
    [totalGlobalMem = 288, gcnArchName = 1160]
);

impl Default for hipDeviceProp_tR0600 {
    fn default() -> Self {
        // SAFETY: it is all integers.
        unsafe { std::mem::zeroed() }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct hipMemPoolProps {
    allocType: c_uint,
    handleTypes: c_uint,
    location: [c_int; 2],
    _rest: [u64; 9],
}

layout!(hipMemPoolProps, size = 88, align = 8, [location = 8]);

impl hipMemPoolProps {
    /// A pool of a device's own memory, which is not shared with other processes.
    pub fn on_device(device: c_int) -> Self {
        const PINNED: c_uint = 1;
        const DEVICE: c_int = 1;
        Self {
            allocType: PINNED,
            handleTypes: 0,
            location: [DEVICE, device],
            _rest: [0; 9],
        }
    }
}

macro_rules! functions {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {
        $(function!(fn $name($($parameter: $type),*) -> hipError_t);)*
    };
}

functions! {
    hipInit(flags: c_uint);
    hipRuntimeGetVersion(version: *mut c_int);
    hipGetDeviceCount(count: *mut c_int);
    hipGetDevicePropertiesR0600(properties: *mut hipDeviceProp_tR0600, device: c_int);
    hipDeviceGetAttribute(value: *mut c_int, which: hipDeviceAttribute_t, device: c_int);
    hipGetDevice(device: *mut c_int);
    hipSetDevice(device: c_int);
    hipDeviceSynchronize();

    hipStreamCreateWithFlags(stream: *mut Handle, flags: c_uint);
    hipStreamDestroy(stream: Handle);
    hipStreamQuery(stream: Handle);
    hipStreamSynchronize(stream: Handle);
    hipStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);

    hipEventCreateWithFlags(event: *mut Handle, flags: c_uint);
    hipEventDestroy(event: Handle);
    hipEventRecord(event: Handle, stream: Handle);
    hipEventQuery(event: Handle);
    hipEventSynchronize(event: Handle);
    hipEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);

    hipMemPoolCreate(pool: *mut Handle, properties: *const hipMemPoolProps);
    hipMemPoolSetAttribute(pool: Handle, which: c_uint, value: *mut c_void);
    hipMemPoolDestroy(pool: Handle);
    hipMallocFromPoolAsync(address: *mut *mut c_void, bytes: usize, pool: Handle, stream: Handle);
    hipFreeAsync(address: *mut c_void, stream: Handle);
    hipMalloc(address: *mut *mut c_void, bytes: usize);
    hipFree(address: *mut c_void);
    hipHostMalloc(host: *mut *mut c_void, bytes: usize, flags: c_uint);
    hipHostGetDevicePointer(address: *mut *mut c_void, host: *mut c_void, flags: c_uint);
    hipHostFree(host: *mut c_void);

    hipMemcpyHtoDAsync(to: *mut c_void, from: *const c_void, bytes: usize, stream: Handle);
    hipMemcpyDtoHAsync(to: *mut c_void, from: *mut c_void, bytes: usize, stream: Handle);
    hipMemcpy2DAsync(to: *mut c_void, to_pitch: usize, from: *const c_void, from_pitch: usize, width: usize,
        height: usize, kind: c_uint, stream: Handle);
    hipMemsetD8Async(to: *mut c_void, value: u8, bytes: usize, stream: Handle);

    hipModuleLoadData(module: *mut Handle, code: *const c_void);
    hipModuleUnload(module: Handle);
    hipModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut c_int, function: Handle, threads: c_int,
        shared_bytes: usize);
    hipModuleLaunchKernel(function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
        block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: Handle, parameters: *mut *mut c_void,
        extra: *mut *mut c_void);
    hipModuleLaunchCooperativeKernel(function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
        block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: Handle, parameters: *mut *mut c_void);

    hipStreamBeginCapture(stream: Handle, mode: c_uint);
    hipStreamEndCapture(stream: Handle, graph: *mut Handle);
    hipGraphDestroy(graph: Handle);
    hipGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    hipGraphLaunch(executable: Handle, stream: Handle);
    hipGraphExecDestroy(executable: Handle);
}
