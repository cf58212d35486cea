//! Modules and launches. A module is 16 bytes of memory, which are also its one global. A library is its module.

use std::ffi::{CStr, c_char};

use warploom_sys::driver::{CUlaunchConfig, CUresult, CUtensorMap};

use super::current;
use crate::model::Work;

driver! {
    model;

    fn cuModuleLoadDataEx(module: &mut u64, ptx: *const c_char, count: u32, options: usize, values: &[*mut u8; 2]) {
        // SAFETY: the image is a C string.
        if !unsafe { CStr::from_ptr(ptx) }.to_bytes().starts_with(b".version") {
            let log = b"line 1; fatal: Missing .version directive\0";
            // SAFETY: the first option is the error log, which is longer than this.
            unsafe { values[0].copy_from(log.as_ptr(), log.len()) };
            return Err(CUresult::CUDA_ERROR_INVALID_PTX);
        }
        *module = model.allocate(16)?
    }
    fn cuLibraryLoadData(library: &mut u64, ptx: *const c_char, jit_options: usize, jit_values: usize, jit_count: u32,
        options: usize, values: usize, count: u32) {
        // SAFETY: the code is a C string.
        if !unsafe { CStr::from_ptr(ptx) }.to_bytes().starts_with(b".version") {
            return Err(CUresult::CUDA_ERROR_INVALID_PTX);
        }
        *library = model.allocate(16)?
    }
    fn cuLibraryGetModule(module: &mut u64, library: u64) { *module = library }
    fn cuLibraryUnload(library: u64) { model.free_now(library)? }
    fn cuModuleUnload(module: u64) { model.free_now(module)? }
    fn cuModuleGetFunction(function: &mut usize, module: u64, name: *const c_char) {
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        if !name.chars().all(|letter| "rwts".contains(letter)) {
            return Err(CUresult::CUDA_ERROR_NOT_FOUND);
        }
        model.functions.push((module, name.into_owned()));
        *function = model.functions.len()
    }
    fn cuModuleGetGlobal_v2(address: &mut u64, len: &mut usize, module: u64, name: usize) {
        (*address, *len) = (module, 16)
    }
    fn cuFuncGetParamInfo(function: usize, index: usize, offset: &mut usize, size: &mut usize) {
        if index >= model.functions[function - 1].1.len() {
            return Err(CUresult::CUDA_ERROR_INVALID_VALUE);
        }
        (*offset, *size) = (8 * index, 8)
    }
    fn cuFuncGetAttribute(value: &mut i32, which: u32, function: usize) { *value = 0 }
    fn cuFuncSetAttribute(function: usize, which: u32, value: i32) {}
    fn cuLaunchKernelEx(config: &CUlaunchConfig, function: usize, parameters: *const *const u64, extra: usize) {
        let (module, name) = &model.functions[function - 1];
        let mut touches = vec![(*module, 1, false)];
        for (index, letter) in name.char_indices() {
            // SAFETY: the kernel has one address or object among its parameters for each letter of its name.
            let address = unsafe { **parameters.add(index) };
            touches.push((address, 1, letter == 'w'));
            touches.extend(model.objects.get(&address).map(|&resource| (resource, 1, letter == 's')));
        }
        model.queue(config.hStream.addr(), current(), Work { touches, effect: None })?
    }
    fn cuTensorMapEncodeTiled(map: &mut CUtensorMap, element: u32, rank: u32, address: u64, extents: usize,
        strides: usize, box_extents: usize, steps: usize, interleave: u32, swizzle: u32, promotion: u32, fill: u32) {
        map.opaque[..4].copy_from_slice(&[address, element.into(), rank.into(), swizzle.into()])
    }
}
