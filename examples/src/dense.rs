//! A tiny network of square linear layers, computed on the host. It stands for a framework's kernels,
//! so that the examples also run on the simulator.

/// Each layer has this many inputs and outputs.
pub const WIDTH: usize = 6;

/// A layer's weights, one column after another. Any run of whole columns is a matrix too.
pub fn weights(layer: usize) -> Vec<f32> {
    wave(WIDTH * WIDTH, layer as f32 + 0.5)
}

/// The input of the sample with this number.
pub fn sample(number: usize) -> Vec<f32> {
    wave(WIDTH, 10.0 + number as f32)
}

fn wave(len: usize, phase: f32) -> Vec<f32> {
    (0..len)
        .map(|at| (phase + (at * at) as f32).sin() / 2.0)
        .collect()
}

/// The product of some `columns` and as many `inputs`.
pub fn forward(columns: &[f32], inputs: &[f32]) -> Vec<f32> {
    let row = |row| {
        dot(
            &Vec::from_iter(columns.chunks(WIDTH).map(|it| it[row])),
            inputs,
        )
    };
    (0..WIDTH).map(row).collect()
}

/// The gradients of `columns` and of `inputs`, from that of the output.
pub fn backward(columns: &[f32], inputs: &[f32], gradient: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let of_column = |&input: &f32| gradient.iter().map(move |it| it * input);
    (
        inputs.iter().flat_map(of_column).collect(),
        columns.chunks(WIDTH).map(|it| dot(it, gradient)).collect(),
    )
}

/// What one rank gets for the mean gradient of each layer over the first `samples`. The loss is half
/// the square of the output.
pub fn gradients(layers: &[Vec<f32>], samples: usize) -> Vec<Vec<f32>> {
    let mut means = vec![vec![0.0; WIDTH * WIDTH]; layers.len()];
    for number in 0..samples {
        let mut inputs = vec![sample(number)];
        layers
            .iter()
            .for_each(|it| inputs.push(forward(it, &inputs[inputs.len() - 1])));
        let mut gradient = inputs[layers.len()].clone();
        for at in (0..layers.len()).rev() {
            let of_layer;
            (of_layer, gradient) = backward(&layers[at], &inputs[at], &gradient);
            add(&mut means[at], &of_layer, 1.0 / samples as f32);
        }
    }
    means
}

/// Adds `factor` times `values` to `sums`.
pub fn add(sums: &mut [f32], values: &[f32], factor: f32) {
    (sums.iter_mut().zip(values)).for_each(|(sum, value)| *sum += factor * value);
}

/// Fails unless the two differ only by rounding.
pub fn expect_close(got: &[f32], want: &[f32]) -> anyhow::Result<()> {
    let is_close = |(got, want): (&f32, &f32)| (got - want).abs() < 1e-5;
    anyhow::ensure!(
        got.len() == want.len() && got.iter().zip(want).all(is_close),
        "got {got:?}, but one rank gets {want:?}"
    );
    Ok(())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
