//! Ranks in a grid, with a communicator along each dimension.

use nccl::Communicator;

use crate::shape::{self, Shape};
use crate::{Error, Result, gather_values};

/// The ranks of a communicator in a grid of named dimensions.
///
/// The last dimension varies fastest, so its ranks are neighbours: put tensor parallelism there.
/// Errors name the dimension on which a rank was waiting.
#[derive(Clone, Debug)]
pub struct Mesh {
    world: Communicator,
    shape: Shape,
    comms: Vec<Communicator>,
}

impl Mesh {
    /// Lays out the ranks of `world`. One size may be `None`, and is then inferred. Collective and
    /// blocking.
    ///
    /// The new communicators have the stream and the settings of `world`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Shape`] if the shape does not fit the ranks, or differs between them. It also
    /// fails as [`Communicator::split`] does.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(world: &nccl::Communicator) -> gpucomm_mesh::Result<()> {
    /// let shape = [("pipeline", Some(2)), ("data", None), ("tensor", Some(4))];
    /// let mesh = gpucomm_mesh::Mesh::new(world, &shape)?;
    ///
    /// let mut partial = world.stream().alloc_zeros::<f32>(1024)?;
    /// mesh.comm("tensor")?.all_reduce_in_place(&mut partial, nccl::Sum)?;
    /// if let (_, Some(next)) = mesh.neighbours("pipeline")? {
    ///     mesh.comm("pipeline")?.send(&partial, next)?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn new(world: &Communicator, shape: &[(&str, Option<usize>)]) -> Result<Self> {
        let (own, ranks) = (shape::describe(shape), world.size());
        let all = gather_values(world, &own)?;
        if let Some(rank) = all.iter().position(|theirs| *theirs != own) {
            let problem = format!("rank {rank} asks for [{}]; give all the same", all[rank]);
            return Err(Error::Shape {
                shape: own,
                ranks,
                problem,
            });
        }
        let mut mesh = Self {
            world: world.clone(),
            shape: Shape::fit(shape, ranks)?,
            comms: Vec::new(),
        };
        let comms = shape.iter().map(|&(name, _)| mesh.flatten(&[name]));
        mesh.comms = comms.collect::<Result<_>>()?;
        Ok(mesh)
    }

    /// The ranks that differ from this one only along `dimension`. Its size is the dimension's.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if there is no such dimension.
    pub fn comm(&self, dimension: &str) -> Result<&Communicator> {
        Ok(&self.comms[self.shape.position(dimension)?])
    }

    /// This rank's place along `dimension`, which is its rank in that [communicator](Self::comm).
    ///
    /// # Errors
    ///
    /// Fails as [`comm`](Self::comm) does.
    pub fn coordinate(&self, dimension: &str) -> Result<usize> {
        Ok(self.comm(dimension)?.rank())
    }

    /// The coordinates before and after this rank's. A pipeline's ends each lack one.
    ///
    /// # Errors
    ///
    /// Fails as [`comm`](Self::comm) does.
    pub fn neighbours(&self, dimension: &str) -> Result<(Option<usize>, Option<usize>)> {
        let comm = self.comm(dimension)?;
        let next = Some(comm.rank() + 1).filter(|&next| next < comm.size());
        Ok((comm.rank().checked_sub(1), next))
    }

    /// A new communicator across several dimensions, of which the last varies fastest. Collective
    /// among all ranks of the mesh, and blocking, so keep the result.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if a dimension is unknown, or stands twice. It also fails as
    /// [`Communicator::split`] does.
    pub fn flatten(&self, dimensions: &[&str]) -> Result<Communicator> {
        let name = dimensions.join("+");
        let positions = dimensions.iter().map(|name| self.shape.position(name));
        let positions: Vec<_> = positions.collect::<Result<_>>()?;
        if (1..positions.len()).any(|at| positions[..at].contains(&positions[at])) {
            let problem = format!("`{name}` has a dimension twice; give each once");
            return Err(Error::usage("flatten", problem));
        }
        let (place, lowest) = self.shape.locate(self.world.rank(), &positions);
        let config = self.world.config().clone().name(name);
        let comm = self.world.split(Some(lowest), place, &config)?;
        Ok(comm.expect("a rank with a colour is a member"))
    }
}
