//! Several ranks on the simulator, with their tensors on the CPU, held against one rank.

mod checkpoints;
mod collectives;
mod failures;
mod sampler;
mod support;
mod tensor_parallel;
mod training;
