//! `gpucomm doctor` and `gpucomm topo`, on small trees that stand for machines.

mod capture;
mod gdrcopy;
mod gpus;
mod limits;
mod live;
mod machine;
mod nics;
mod paths;
mod report;
mod settings;
mod software;

use serde_json::json;

use self::machine::*;
use self::report::*;
