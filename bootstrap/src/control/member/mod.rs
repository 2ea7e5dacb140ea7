//! One rank's side of the control plane. Each file uses only those before it in this order:
//! `state`, `failing`, `leaving`, `receive`, `report`, `surviving`, `watchdog`, `exit`.

mod exit;
mod failing;
mod leaving;
mod receive;
mod report;
mod state;
mod surviving;
mod watchdog;

pub(super) use leaving::FAREWELL;
pub(crate) use state::Member;
pub(super) use state::Outside;
pub(crate) use watchdog::Waiting;
