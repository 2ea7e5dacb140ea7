//! Watches a job's processes until all have ended.

use std::collections::HashSet;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};
use signal_hook::consts::signal::*;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::orphans::Orphans;
use super::outcome::{Exit, Failure, Outcome};

/// The time between SIGTERM and SIGKILL.
const KILL_AFTER: Duration = Duration::from_secs(2);

/// When the supervisor gives up on ranks that are still running.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// After a failure or a signal. It outlasts the time that the other ranks take to notice a
    /// failure, so that their own messages, which name the culprit, get out.
    pub grace: Duration,
    /// Lets the other ranks finish when one fails. The job then succeeds if its survivors have
    /// recovered, and all of them succeed.
    pub keep_going: bool,
    pub timeout: Option<Duration>,
}

/// How a process relates to the launcher.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// In a session of its own, so that signals reach all it starts, and only through us.
    Rank,
    /// The same, but it gets the chance to end ranks of its own if we are killed.
    Launcher,
    /// Shares our terminal, as `gdb` or a shell must, and decides for itself what Ctrl-C means.
    Interactive,
}

enum Event {
    Exited { index: usize, exit: Exit },
    ChildChanged(Pid),
    Signal { number: i32, from_terminal: bool },
}

struct Process {
    name: String,
    child: Child,
    role: Role,
    exit: Option<Exit>,
}

impl Process {
    fn signal(&self, signal: Signal) {
        // The child stays unreaped until it is dropped, so its id cannot name another process.
        let pid = Pid::from_child(&self.child);
        let _ = match self.role {
            Role::Interactive => process::kill_process(pid, signal),
            Role::Rank | Role::Launcher => process::kill_process_group(pid, signal),
        };
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.child.wait();
    }
}

/// Dropping it kills whatever still runs.
pub(super) struct Supervisor {
    processes: Vec<Process>,
    sender: Sender<Event>,
    events: Receiver<Event>,
}

impl Supervisor {
    pub(super) fn new() -> Self {
        let (sender, events) = mpsc::channel();
        Self {
            processes: Vec::new(),
            sender,
            events,
        }
    }

    /// From now on, signals to this process go to the job.
    pub(super) fn catch_signals(&self) -> io::Result<()> {
        let mut caught = vec![SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCHLD];
        if !under_nohup() {
            caught.push(SIGHUP);
        }
        let mut signals = SignalsInfo::<WithRawSiginfo>::new(caught)?;
        let sender = self.sender.clone();
        thread::Builder::new().spawn(move || {
            for info in &mut signals {
                let event = match info.si_signo {
                    // SAFETY: the kernel fills in this field for SIGCHLD.
                    SIGCHLD => Pid::from_raw(unsafe { info.si_pid() }).map(Event::ChildChanged),
                    number => Some(Event::Signal {
                        number,
                        from_terminal: info.si_code == libc::SI_KERNEL && number != SIGHUP,
                    }),
                };
                // After the job nobody listens, so a late Ctrl-C cannot cut the cleanup short.
                let _ = event.map(|event| sender.send(event));
            }
        })?;
        Ok(())
    }

    /// Starts `command`. It dies with the calling thread, which must be the one to [`Self::wait`].
    pub(super) fn spawn(
        &mut self,
        name: String,
        role: Role,
        command: &mut Command,
    ) -> io::Result<&mut Child> {
        let prepare = move || {
            if role != Role::Interactive {
                process::setsid()?;
            }
            let signal = if role == Role::Rank {
                Signal::KILL
            } else {
                Signal::TERM
            };
            Ok(process::set_parent_process_death_signal(Some(signal))?)
        };
        // SAFETY: `prepare` makes two system calls, and neither allocates nor takes a lock.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        let index = self.processes.len();
        self.processes.push(Process {
            name,
            child,
            role,
            exit: None,
        });
        Ok(&mut self.processes[index].child)
    }

    /// Returns when every process has exited, by itself or by our hand. `survivors` then gives the
    /// indices of those that went on after the last recovery, if there was one.
    pub(super) fn wait(
        mut self,
        limits: Limits,
        orphans: Option<&Orphans>,
        survivors: impl FnOnce() -> Option<Vec<usize>>,
    ) -> io::Result<Outcome> {
        let mut pids = HashSet::new();
        for (index, process) in self.processes.iter().enumerate() {
            let (pid, sender) = (Pid::from_child(&process.child), self.sender.clone());
            pids.insert(pid);
            thread::Builder::new().spawn(move || {
                let exit = wait_without_reaping(pid);
                let _ = sender.send(Event::Exited { index, exit });
            })?;
        }
        let after = |delay| Instant::now().checked_add(delay);
        let mut outcome = Outcome::default();
        let mut failed = Vec::new();
        let mut deadline = limits.timeout.and_then(after);
        let mut ending = false;
        let mut running = self.processes.len();

        while running > 0 {
            match self.next_event(deadline) {
                Some(Event::Exited { index, exit }) => {
                    self.processes[index].exit = Some(exit);
                    running -= 1;
                    if exit == Exit::SUCCESS
                        || ending
                        || outcome.failure.is_some() && failed.is_empty()
                    {
                        continue;
                    }
                    let who = self.processes[index].name.clone();
                    failed.push(Failure::Process { who, exit });
                    if failed.len() == 1 && !limits.keep_going {
                        deadline = deadline.into_iter().chain(after(limits.grace)).min();
                    }
                }
                Some(Event::ChildChanged(pid)) => {
                    if let Some(orphans) = orphans.filter(|_| !pids.contains(&pid)) {
                        orphans.reap(&pids);
                    }
                }
                Some(Event::Signal {
                    number: SIGTSTP, ..
                }) => self.suspend(),
                // The terminal has sent it to the command too.
                Some(Event::Signal {
                    from_terminal: true,
                    ..
                }) if self.is_interactive() => {}
                Some(Event::Signal { number, .. }) => {
                    self.signal(Signal::from_named_raw(number).unwrap_or(Signal::TERM));
                    if !matches!(number, SIGUSR1 | SIGUSR2) {
                        // A second Ctrl-C cuts the grace short.
                        let grace = if outcome.failure.is_some() {
                            Duration::ZERO
                        } else {
                            limits.grace
                        };
                        deadline = deadline.into_iter().chain(after(grace)).min();
                        outcome
                            .failure
                            .get_or_insert(Failure::Interrupted { signal: number });
                    }
                }
                None if ending => {
                    self.signal(Signal::KILL);
                    deadline = None;
                }
                None => {
                    if let Some(timeout) = limits
                        .timeout
                        .filter(|_| failed.is_empty() || limits.keep_going)
                    {
                        outcome
                            .failure
                            .get_or_insert(Failure::TimedOut { after: timeout });
                    }
                    let names: Vec<_> = self.running().map(|p| p.name.as_str()).collect();
                    outcome
                        .notes
                        .push(format!("ended {}, still running", names.join(", ")));
                    self.signal(Signal::TERM);
                    self.signal(Signal::CONT);
                    (ending, deadline) = (true, after(KILL_AFTER));
                }
            }
        }

        let has_succeeded =
            |&index: &usize| self.processes.get(index).and_then(|p| p.exit) == Some(Exit::SUCCESS);
        let survived = survivors().is_some_and(|team| team.iter().all(has_succeeded));
        let fatal =
            !failed.is_empty() && !(limits.keep_going && (survived || outcome.failure.is_some()));
        if fatal {
            outcome.failure = Some(failed.remove(0));
        }
        let then = if fatal { "then " } else { "" };
        outcome
            .notes
            .splice(..0, failed.iter().map(|failure| format!("{then}{failure}")));
        Ok(outcome)
    }

    /// `None` at the deadline.
    fn next_event(&self, deadline: Option<Instant>) -> Option<Event> {
        match deadline {
            Some(deadline) => {
                let left = deadline.checked_duration_since(Instant::now())?;
                self.events.recv_timeout(left).ok()
            }
            None => self.events.recv().ok(),
        }
    }

    fn running(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(|p| p.exit.is_none())
    }

    fn is_interactive(&self) -> bool {
        self.processes.iter().any(|p| p.role == Role::Interactive)
    }

    fn signal(&self, signal: Signal) {
        self.running().for_each(|process| process.signal(signal));
    }

    /// Ctrl-Z. The kernel drops SIGTSTP for a session without a terminal, so ranks get SIGSTOP.
    fn suspend(&self) {
        self.signal(Signal::STOP);
        let _ = signal_hook::low_level::raise(SIGSTOP);
        self.signal(Signal::CONT);
    }
}

fn wait_without_reaping(pid: Pid) -> Exit {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let status = rustix::io::retry_on_intr(|| process::waitid(WaitId::Pid(pid), options));
    let exit = status.ok().flatten().and_then(|status| {
        let signal = status.terminating_signal().map(Exit::Signal);
        signal.or(status.exit_status().map(Exit::Code))
    });
    exit.unwrap_or(Exit::Code(1))
}

fn under_nohup() -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(SIGHUP, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
