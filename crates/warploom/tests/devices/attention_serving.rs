//! Attention as a server runs it: mixed batches of uneven lengths, batch invariance, and latent and
//! wide heads.

use fastrand::Rng;
use warploom::TensorView;
use warploom::ops::attention::{Align, Attention, Batch, CacheMut, Config, Mask};
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, add};

use crate::array::{Array, Lie};
use crate::attention::{CAUSAL, TIERS, prefill};
use crate::attention_case::{Case, Storage};

pub fn add(suite: &mut Suite) {
    add!(
        suite.targets(&TIERS),
        chunks_and_decodes_share_a_batch,
        a_batch_invariant_query_has_the_same_bits_in_any_company,
        a_batch_invariant_window_looks_up_no_page_before_it,
        latent_attention_is_right,
        heads_of_512_are_right,
    );
    add!(
        suite.both(),
        keys_are_balanced_by_their_real_lengths,
        a_latent_cache_is_appended_to
    );
    add!(suite.host(), a_chunk_keeps_its_kernel_beside_decodes);
}

fn balanced(case: Case) -> Case {
    let config = case.config.map(|config| Config {
        balanced: true,
        ..config
    });
    Case { config, ..case }
}

fn served(lengths: &[[usize; 2]], queries: Storage) -> Case {
    Case {
        lengths: lengths.into(),
        heads: [4, 2],
        sizes: [16; 2],
        storage: [queries, Storage::Paged(16)],
        mask: CAUSAL,
        ..Case::new(0, 0)
    }
}

fn keys_are_balanced_by_their_real_lengths(device: &Device) -> Outcome {
    let config = Some("16x16,stages=2,band=0,warps=1x1,splits=1,balanced".parse()?);
    // With so many heads there are few parts, each of several sequences.
    let uneven = Vec::from_iter([700, 0, 3, 90, 16, 17, 0, 250, 1, 1, 33].map(|keys| [1, keys]));
    for heads in [[4, 2], [40, 40]] {
        Case {
            heads,
            config,
            has_sinks: true,
            ..served(&uneven, Storage::Dense)
        }
        .run(device)?;
    }
    // More sequences than a block has threads, and nearly alike.
    let many = Vec::from_iter((0..40).map(|index| [1, 20 + index % 5]));
    Case {
        heads: [8, 8],
        config,
        ..served(&many, Storage::Dense)
    }
    .run(device)?;
    // Two tiles of rows, under a window.
    let mask = Mask::window(Align::BottomRight, 100, 0);
    Case {
        config,
        mask,
        ..served(&[[9, 300], [9, 4]], Storage::Dense)
    }
    .run(device)?;
    Ok(())
}

fn chunks_and_decodes_share_a_batch(device: &Device) -> Outcome {
    let lengths = [
        [1, 400],
        [150, 170],
        [0, 9],
        [3, 40],
        [1, 0],
        [20, 20],
        [1, 1],
    ];
    let case = served(&lengths, Storage::Packed);
    balanced(prefill(
        device,
        Case {
            has_sinks: true,
            ..case.clone()
        },
    ))
    .run(device)?;
    served(&[[1, 300], [1, 20]], Storage::Packed).run(device)?;
    served(&[[70, 70]], Storage::Packed).run(device)?;
    Ok(())
}

fn a_chunk_keeps_its_kernel_beside_decodes() -> Outcome {
    let plan = Attention::<bf16>::new(32, 128)
        .kv_heads(8)
        .mask(CAUSAL)
        .build(&Device::simulator())?;
    let cache = TensorView::<bf16, 4>::placeholder([4096, 16, 8, 128])?;
    for decodes in [32, 255] {
        let batch = Batch::new(
            TensorView::placeholder([1, 2048 + decodes, 32, 128])?,
            cache,
            cache,
        )
        .query_offsets(TensorView::placeholder([decodes + 2])?)
        .pages(TensorView::placeholder([decodes + 1, 2048])?)
        .key_lengths(TensorView::placeholder([decodes + 1])?);
        let config = plan.config(&batch)?.to_string();
        assert!(
            config.contains("warpgroups") && config.ends_with("balanced"),
            "{config}"
        );
    }
    Ok(())
}

/// One sequence is prefilled whole, and then its queries come again as chunks and as steps of decode,
/// each a sequence of its own with the same pages.
fn a_batch_invariant_query_has_the_same_bits_in_any_company(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(1));
    let (tokens, row) = (208, 4 * 64);
    let q = Array::<bf16, 4>::random(stream, [1, tokens, 4, 64], Lie::Dense, 4.0, rng);
    let [k, v] =
        [(); 2].map(|()| Array::<bf16, 4>::random(stream, [13, 16, 2, 64], Lie::Dense, 2.0, rng));
    for mask in [CAUSAL, Mask::window(Align::BottomRight, 90, 0)] {
        let layer = Attention::<bf16>::new(4, 64)
            .kv_heads(2)
            .mask(mask)
            .batch_invariant();
        let plan = layer.build(device)?;
        let run = |cuts: &[u32], width: usize, is_packed: bool| {
            let sequences = cuts.len() - 1;
            let offsets = stream.upload(cuts, [cuts.len()])?;
            let table = Vec::from_iter((0..sequences * width).map(|at| (at % width) as u32));
            let table = stream.upload(&table, [sequences, width])?;
            let mut out = stream.zeros(q.shape)?;
            let range = match is_packed {
                true => 0..tokens,
                false => cuts[0] as usize..cuts[1] as usize,
            };
            let batch = Batch::new(q.view().slice(1, range.clone())?, k.view(), v.view())
                .pages(&table)
                .key_lengths(offsets.view().slice(0, 1..)?);
            let batch = if is_packed {
                batch.query_offsets(&offsets)
            } else {
                batch
            };
            plan.run(stream, batch, (), out.view_mut().slice(1, range)?)?;
            stream.download(&out)
        };
        let whole = run(&[0, 208], 13, false)?;
        assert_eq!(run(&[0, 1, 70, 71, 73, 207, 208], 500, true)?, whole);
        assert_eq!(
            run(&[199, 200], 40, false)?[199 * row..][..row],
            whole[199 * row..][..row]
        );
    }
    let split = "16x64,stages=2,band=0,warps=1x4,splits=1".parse()?;
    let plan = Attention::new(4, 64)
        .kv_heads(2)
        .batch_invariant()
        .build(device)?
        .with_config(split);
    let batch = Batch::new(q.view(), k.view().slice(0, ..1)?, v.view().slice(0, ..1)?);
    let refusal = plan.config(&batch).unwrap_err().to_string();
    assert!(refusal.contains("batch-invariant only if"), "{refusal}");
    Ok(())
}

fn a_batch_invariant_window_looks_up_no_page_before_it(device: &Device) -> Outcome {
    let case = Case {
        mask: Mask::window(Align::BottomRight, 20, 0),
        ..served(&[[1, 110], [40, 120]], Storage::Packed)
    };
    case.run_as::<bf16, bf16>(device, case.attention().batch_invariant().inputs())?;
    Ok(())
}

fn latent_attention_is_right(device: &Device) -> Outcome {
    let latent = |heads, lengths: &[[usize; 2]], queries| Case {
        heads: [heads, 1],
        sizes: [576, 512],
        is_latent: true,
        ..served(lengths, queries)
    };
    latent(16, &[[1, 150], [1, 7]], Storage::Dense).run(device)?;
    Case {
        has_sinks: true,
        ..latent(72, &[[1, 290], [1, 0]], Storage::Dense)
    }
    .run(device)?;
    latent(5, &[[1, 40], [15, 35]], Storage::Packed).run(device)?;
    let case = Case {
        has_scales: true,
        ..latent(30, &[[2, 170]], Storage::Dense)
    };
    case.run_as::<f16, e4m3>(device, case.attention().inputs())?;
    // Narrow heads may be latent too.
    let narrow = Case {
        sizes: [48, 24],
        ..latent(2, &[[30, 50]], Storage::Dense)
    };
    narrow.run(device)?;
    prefill(device, narrow).run(device)?;
    Ok(())
}

fn heads_of_512_are_right(device: &Device) -> Outcome {
    let case = |sizes, queries| Case {
        sizes,
        mask: CAUSAL,
        ..Case::new(queries, 70)
    };
    case([64, 300], 9).run(device)?;
    Case {
        lie: Lie::Shifted,
        ..case([20, 257], 2)
    }
    .run(device)?;
    if device.target().shared_bytes() < 99 << 10 {
        let refusal = case([512; 2], 1).run(device).unwrap_err().to_string();
        assert!(refusal.contains("shared memory"), "{refusal}");
        return Ok(());
    }
    case([512; 2], 1).run(device)?;
    let wide = case([512; 2], 40);
    wide.run_as::<f16, f16>(
        device,
        wide.attention().inputs().visible(|_, _| true.into()),
    )?;
    let refusal = wide
        .attention::<f16>()
        .backward(device)
        .unwrap_err()
        .to_string();
    assert!(refusal.contains("heads of up to 256"), "{refusal}");
    Ok(())
}

fn a_latent_cache_is_appended_to(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(2));
    let append = Attention::<bf16>::new(16, 576)
        .kv_heads(1)
        .value_size(512)
        .append(device)?;
    let [k, v] = [64, 512]
        .map(|size| Array::<bf16, 4>::random(stream, [1, 2, 1, size], Lie::Dense, 2.0, rng));
    let mut cache = Array::<e4m3, 4>::poisoned(stream, [1, 4, 1, 576], Lie::Dense);
    let lengths = stream.upload(&[3], [1])?;
    append.run(
        stream,
        k.view(),
        v.view(),
        CacheMut::latent(cache.view_mut(), &lengths),
    )?;
    let unused = [f64::NAN; 576];
    let [k, v] = [&k.values, &v.values];
    let expected = [&unused, &v[..512], &k[..64], &v[512..], &k[64..], &unused].concat();
    cache.check(stream, &expected, [0.0; 2], "the cache");
    Ok(())
}
