use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Module, Tensor, safetensors};
use candle_nn::{AdamW, Embedding, Linear, Optimizer, ParamsAdamW};
use gpucomm_candle::{
    ColumnLinear, Comm, DataParallel, Job, Mesh, RowLinear, ShardedAdamW, ShardedEmbedding, Split,
    TensorParallel, Weights,
};
use gpucomm_testing::simulate;

use crate::support::{
    CPU, Network, assert_close, assert_error, connect, random, shared_folder, values,
};

const VOCABULARY: usize = 11;

/// A gated layer between a tied embedding and head. Neither two nor three ranks divide its lengths.
const TENSORS: [(&str, &[usize], Split); 5] = [
    ("embedding", &[VOCABULARY, 6], Split::along(0)),
    ("up.weight", &[2 * 7, 6], Split::fused(0, 2)),
    ("up.bias", &[2 * 7], Split::fused(0, 2)),
    ("down.weight", &[6, 7], Split::along(1)),
    ("down.bias", &[6], Split::WHOLE),
];

fn whole() -> HashMap<&'static str, Tensor> {
    let tensors = TENSORS.iter().enumerate();
    HashMap::from_iter(tensors.map(|(at, (name, dims, _))| (*name, random(at, *dims))))
}

fn loss(layers: [&dyn Module; 4], batch: usize) -> Result<Tensor> {
    let [embedding, up, down, head] = layers;
    let ids = Tensor::from_iter((0..6).map(|at| ((batch + 2 * at) % VOCABULARY) as u32), CPU)?;
    let x = embedding.forward(&ids.reshape((3, 2))?.t()?)?;
    let halves = up.forward(&x)?.chunk(2, 2)?;
    let x = (down.forward(&(halves[0].tanh()? * &halves[1])?)? + x)?;
    Ok((head.forward(&x)? - random(batch, (2, 3, VOCABULARY)))?
        .sqr()?
        .mean_all()?)
}

fn plain_loss(network: &Network, batch: usize) -> Result<Tensor> {
    let [table, up, up_bias, down, down_bias] = TENSORS.map(|(name, ..)| network.get(name));
    let (embedding, head) = (Embedding::new(table.clone(), 6), Linear::new(table, None));
    let (up, down) = (
        Linear::new(up, Some(up_bias)),
        Linear::new(down, Some(down_bias)),
    );
    loss([&embedding, &up, &down, &head], batch)
}

fn parallel_loss(parallel: &TensorParallel, tensors: &[Tensor; 5], batch: usize) -> Result<Tensor> {
    let [table, up, up_bias, down, down_bias] = tensors.clone();
    let embedding = ShardedEmbedding::new(parallel, table.clone(), VOCABULARY)?;
    let up = ColumnLinear::new(parallel, up, Some(up_bias))?;
    let down = RowLinear::new(parallel, down, Some(down_bias))?;
    let head = ColumnLinear::new(parallel, table, None)?;
    let head = |x: &Tensor| Ok(parallel.gather(&head.forward(x)?, VOCABULARY)?);
    loss([&embedding, &up, &down, &head], batch)
}

fn mesh(job: &Job, tensor: usize) -> Result<(Comm, TensorParallel)> {
    let mesh = Mesh::new(
        connect(job)?.communicator(),
        &[("data", None), ("tensor", Some(tensor))],
    )?;
    let parallel = TensorParallel::new(&Comm::new(mesh.comm("tensor")?, CPU)?)?;
    Ok((Comm::new(mesh.comm("data")?, CPU)?, parallel))
}

#[test]
fn a_mesh_trains_clips_and_saves_as_one_rank_does() {
    for (ranks, tensor, is_sharded) in [(3, 3, false), (4, 2, false), (4, 2, true)] {
        simulate(ranks, |job| {
            let ((data, mut parallel), (folder, _kept)) = (mesh(job, tensor)?, shared_folder(job)?);
            let (first, last) = (folder.join(job.rank().to_string()), folder.join("last"));
            safetensors::save(&whole(), &first)?;
            let file = Weights::open(first)?;
            let tensors = TENSORS
                .map(|(name, _, split)| parallel.load(&file, name, split, DType::F32).unwrap());

            let alone = Network(candle_nn::VarMap::new());
            whole().iter().for_each(|(name, it)| alone.insert(name, it));
            let params = ParamsAdamW {
                lr: 0.1,
                eps: 0.01,
                ..Default::default()
            };
            let mut expected = AdamW::new(alone.0.all_vars(), params.clone())?;
            let mut optimizer = AdamW::new(parallel.all_vars(), params.clone())?;
            let mut plain = DataParallel::new(&data, &parallel)?;
            let mut sharded = ShardedAdamW::new(&data, &parallel, params)?;
            plain.set_max_norm(0.5)?;
            sharded.set_max_norm(0.5)?;
            for step in 0..3 {
                let own = parallel_loss(&parallel, &tensors, 3 * step + data.rank())?;
                let norm = if is_sharded {
                    sharded.backward_step(&own)?;
                    sharded.gradient_norm()
                } else {
                    optimizer.step(&plain.backward(&own)?)?;
                    plain.gradient_norm()
                };

                let losses =
                    (0..data.size()).map(|rank| plain_loss(&alone, 3 * step + rank).unwrap());
                let losses = Tensor::stack(&Vec::from_iter(losses), 0)?;
                assert_close(&own, &losses.get(data.rank())?, 1e-4);
                let (mut store, variables) = (losses.mean_all()?.backward()?, alone.0.all_vars());
                let elements = variables
                    .iter()
                    .flat_map(|it| values(store.get(it).unwrap()));
                let true_norm = elements.map(|it| it * it).sum::<f64>().sqrt();
                assert!(true_norm > 0.5 && (norm.unwrap() / true_norm - 1.0).abs() < 1e-4);
                for variable in &variables {
                    store.insert(
                        variable,
                        (store.get(variable).unwrap() * (0.5 / true_norm))?,
                    );
                }
                expected.step(&store)?;
            }

            if is_sharded {
                sharded.save(&last, 3)?
            } else {
                plain.save(&last, 3)?
            }
            let saved = safetensors::load(&last, CPU)?;
            for (name, ..) in TENSORS {
                assert_close(&saved[name], &alone.get(name), 1e-4);
            }
            if is_sharded {
                // With the state loaded again, the next step repeats.
                let mut outcomes = Vec::new();
                for _ in 0..2 {
                    sharded.backward_step(&parallel_loss(&parallel, &tensors, data.rank())?)?;
                    outcomes.push(tensors.each_ref().map(values));
                    assert_eq!(sharded.load(&last)?, 3);
                }
                assert_eq!(outcomes[0], outcomes[1]);
            }
            Ok(job.barrier()?)
        });
    }
}

#[test]
fn added_variables_are_parts_of_rank_0s_and_equal_loaded_ones() {
    simulate(3, |job| {
        let (mut parallel, folder) = (TensorParallel::new(&connect(job)?)?, tempfile::tempdir()?);
        let path = folder.path().join("weights");
        let first = random(0, (4, 8, 3)).to_dtype(DType::BF16)?;
        let splits = [
            Split::WHOLE,
            Split::along(0),
            Split::fused(1, 2),
            Split::along(2),
        ];
        let names = ["a", "b", "c", "d"];
        safetensors::save(&HashMap::from(names.map(|it| (it, first.clone()))), &path)?;
        let own = random(job.rank(), (4, 8, 3)).to_dtype(DType::BF16)?;
        for (name, split) in names.into_iter().zip(splits) {
            let loaded = parallel.load(&Weights::open(&path)?, name, split, DType::F32)?;
            assert_close(
                &parallel.add(&name.to_uppercase(), &own, split)?,
                &loaded,
                0.0,
            );
            assert_eq!(
                loaded.elem_count() < first.elem_count(),
                split != Split::WHOLE
            );
        }
        Ok(())
    });
}

#[test]
fn an_id_past_the_vocabulary_is_an_error_and_the_padding_id_gives_zeros() {
    simulate(2, |job| {
        let mut parallel = TensorParallel::new(&connect(job)?)?;
        let table = parallel.add("table", &random(0, (5, 2)), Split::along(0))?;
        let embedding = ShardedEmbedding::new(&parallel, table, 5)?;
        assert_error(embedding.forward(&Tensor::new(&[5i64], CPU)?), &["5"]);
        assert_eq!(
            values(&embedding.forward(&Tensor::new(&[u32::MAX], CPU)?)?),
            [0.0; 2]
        );
        assert_close(
            &embedding.forward(&Tensor::new(4u8, CPU)?)?,
            &random(0, (5, 2)).get(4)?,
            0.0,
        );
        Ok(())
    });
}

#[test]
fn splits_and_layers_that_do_not_fit_are_refused() {
    simulate(2, |job| {
        let (mut parallel, whole) = (TensorParallel::new(&connect(job)?)?, random(0, (8, 1)));
        for (split, words) in [
            (Split::along(2), "no dimension 2"),
            (Split::along(1), "too short for 2 ranks"),
            (Split::fused(0, 3), "3 equal blocks"),
            (Split::fused(0, 0), "0 equal blocks"),
        ] {
            assert_error(parallel.add("weight", &whole, split), &["`weight`", words]);
        }
        let weight = parallel.add("weight", &whole, Split::along(0))?;
        assert_error(
            parallel.add("weight", &whole, Split::WHOLE),
            &["`weight` already"],
        );
        assert_error(
            ColumnLinear::new(&parallel, weight.clone(), Some(random(0, 8))),
            &["4 outputs", "[8]"],
        );
        assert_error(
            ShardedEmbedding::new(&parallel, weight.clone(), 4),
            &["on all ranks together"],
        );
        assert_error(parallel.gather(&weight.t()?, 4), &["on all ranks together"]);
        Ok(())
    });
}

#[test]
fn a_file_that_is_not_whole_weights_is_named_with_its_fault() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    assert_error(Weights::open(&path), &["model.safetensors", "No such file"]);
    safetensors::save(&whole(), &path).unwrap();
    let good = std::fs::read(&path).unwrap();
    for (bytes, words) in [
        (&b""[..], "not a safetensors file"),
        (
            b"version 1 of a pointer to a large file\n",
            "not a safetensors file",
        ),
        (b"\x02\0\0\0\0\0\0\0[]", "not a safetensors file"),
        (&good[..20], "only the start of one"),
        (&good[..good.len() - 1], "fetch it again"),
    ] {
        std::fs::write(&path, bytes).unwrap();
        assert_error(Weights::open(&path), &["model.safetensors", words]);
    }
}

#[test]
fn ranks_with_different_parts_are_not_taken_for_copies() {
    simulate(2, |job| {
        let comm = connect(job)?;
        let mut parallel = TensorParallel::new(&comm)?;
        let own = parallel.add("weight", &random(0, 8), Split::along(0))?;
        assert_error(
            DataParallel::new(&comm, &parallel),
            &["`weight`", "part 1 of 2", "data dimension"],
        );
        assert_close(&own, &random(0, 8).narrow(0, 4 * job.rank(), 4)?, 0.0);
        Ok(())
    });
}

#[test]
fn a_whole_variable_that_is_used_on_parts_gets_the_gradient_of_all() {
    simulate(3, |job| {
        let mut parallel = TensorParallel::new(&connect(job)?)?;
        let heads = parallel.add("heads", &random(0, (2, 7)), Split::along(1))?;
        let scale = parallel.add("scale", &random(1, (2, 1)), Split::WHOLE)?;
        let own = heads.broadcast_mul(&parallel.for_parts(&scale)?)?;
        let gradients = parallel.gather(&own, 7)?.sum_all()?.backward()?;
        assert_close(
            gradients.get(&scale).unwrap(),
            &random(0, (2, 7)).sum_keepdim(1)?,
            1e-6,
        );
        Ok(())
    });
}
