//! A client of PMIx, which Open MPI, `srun --mpi=pmix` and other launchers serve.
//!
//! PMIx has no stable wire protocol, so this opens `libpmix` at run time. It uses five functions
//! and two structs that are the same from PMIx 2 on.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    fs,
    path::PathBuf,
    ptr,
    sync::{OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use super::{ancestry, store::Store};
use crate::{
    Error, Result,
    control::Participant,
    environment::Environment,
    net::{self, Backoff},
    process,
};

const SONAME: &str = "libpmix.so.2";
const WITHOUT_PMIX: &str = ". GPUCOMM_ROOT=HOST:PORT works without it";
const KEY: &CStr = c"gpucomm.root";

const PMIX_STRING: u16 = 3;
const PMIX_UINT16: u16 = 13;
const PMIX_UINT32: u16 = 14;
const PMIX_RANK_WILDCARD: u32 = u32::MAX - 1;
const PMIX_GLOBAL: u8 = 3;
const PMIX_ERR_TIMEOUT: c_int = -24;
const PMIX_ERR_NOT_FOUND: c_int = -46;

/// `pmix_proc_t`
#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`, with the string member of its union.
#[repr(C)]
struct Value {
    kind: u16,
    string: *mut c_char,
    _rest_of_union: [usize; 2],
}

/// The functions of a `libpmix` that is never unloaded. They are thread-safe.
#[derive(Clone, Copy)]
pub(super) struct Pmix {
    init: unsafe extern "C" fn(*mut Process, *mut c_void, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const c_void,
        usize,
        *mut *mut Value,
    ) -> c_int,
    finalize: unsafe extern "C" fn(*const c_void, usize) -> c_int,
}

/// Finalized at exit, since Open MPI reports a client that is not. PMIx counts its users, so
/// NVSHMEM and MPI can initialize and finalize it in between.
static USED: OnceLock<Result<(Pmix, Process)>> = OnceLock::new();

impl Pmix {
    /// Prefers a copy that is already loaded, then the launcher's own, then the system's.
    pub fn load() -> Result<Self> {
        // SAFETY: the initializers of libpmix have no preconditions. Its plugins need its symbols
        // to be global.
        let open = |path: PathBuf, flags| unsafe {
            Library::open(Some(path), flags | RTLD_LAZY | RTLD_GLOBAL)
        };
        let library = open(SONAME.into(), libc::RTLD_NOLOAD)
            .or_else(|error| launchers_copy().map_or(Err(error), |path| open(path, 0)))
            .or_else(|_| open(SONAME.into(), 0));
        let functions = library.and_then(|library| {
            let library = std::mem::ManuallyDrop::new(library);
            // SAFETY: the types are those of the PMIx standard, and the library stays loaded.
            unsafe {
                Ok(Self {
                    init: *library.get("PMIx_Init")?,
                    put: *library.get("PMIx_Put")?,
                    commit: *library.get("PMIx_Commit")?,
                    get: *library.get("PMIx_Get")?,
                    finalize: *library.get("PMIx_Finalize")?,
                })
            }
        });
        functions.map_err(|error| {
            failed(format!(
                "cannot load {SONAME} ({error}); install libpmix2 or pmix"
            ))
        })
    }

    /// The job's size, this process's number on its host, and the number of ranks there.
    pub fn sizes(env: &Environment) -> Result<(usize, Option<usize>, Option<usize>)> {
        let ask = || {
            let pmix = Self::load()?;
            let own = pmix.start()?;
            let job = Process {
                rank: PMIX_RANK_WILDCARD,
                ..own
            };
            let size = pmix.number(&job, c"pmix.job.size");
            Ok((
                size.ok_or_else(|| failed("the launcher gives no size".into()))?,
                pmix.number(&own, c"pmix.lrank"),
                pmix.number(&job, c"pmix.local.size"),
            ))
        };
        let answer = within(Instant::now() + env.timeout()?, ask)?;
        let answer = answer.unwrap_or_else(|| Err(failed("the launcher does not answer".into())));
        answer.map_err(|error| {
            let cause = error.to_string().replace(WITHOUT_PMIX, "");
            let problem = format!(
                "is set, but the job's size is not known: {cause}. Set RANK, WORLD_SIZE, \
                 MASTER_ADDR and MASTER_PORT, or GPUCOMM_LAUNCHER=none for a job of one rank"
            );
            Error::setting("PMIX_RANK", problem)
        })
    }

    /// Connects to the launcher, once in a process.
    fn start(self) -> Result<Process> {
        let started = USED.get_or_init(|| {
            let mut own = Process {
                namespace: [0; 256],
                rank: 0,
            };
            // SAFETY: `own` is writable, and the list of options is empty.
            check("PMIx_Init", unsafe {
                (self.init)(&mut own, ptr::null_mut(), 0)
            })?;
            process::at_exit(finalize);
            Ok((self, own))
        });
        started.clone().map(|(_, own)| own)
    }

    fn number(self, of: &Process, key: &CStr) -> Option<usize> {
        let mut value = ptr::null_mut();
        // SAFETY: the arguments are valid, and there are no options. On success the caller owns a
        // value from `malloc`, whose union begins with the member that its kind names.
        unsafe {
            if (self.get)(of, key.as_ptr(), ptr::null(), 0, &mut value) != 0 || value.is_null() {
                return None;
            }
            let union = &raw const (*value).string;
            let number = match (*value).kind {
                PMIX_UINT16 => Some(union.cast::<u16>().read().into()),
                PMIX_UINT32 => Some(union.cast::<u32>().read() as usize),
                _ => None,
            };
            libc::free(value.cast());
            number
        }
    }

    fn converse(self, text: Option<String>, deadline: Instant) -> Result<Option<String>> {
        let own = self.start()?;
        match text {
            Some(text) => self.post(&text).map(|()| Some(text)),
            None => self.fetch(&Process { rank: 0, ..own }, deadline),
        }
    }

    fn post(self, text: &str) -> Result<()> {
        let text = CString::new(text).map_err(|error| failed(error.to_string()))?;
        let mut value = Value {
            kind: PMIX_STRING,
            string: text.as_ptr().cast_mut(),
            _rest_of_union: [0; 2],
        };
        // SAFETY: both strings are terminated, and PMIx only copies them.
        check("PMIx_Put", unsafe {
            (self.put)(PMIX_GLOBAL, KEY.as_ptr(), &mut value)
        })?;
        // SAFETY: the library is initialized.
        check("PMIx_Commit", unsafe { (self.commit)() })
    }

    /// There is no fence: the server holds the request until rank 0 has committed. The other ranks
    /// thus go on without each other, and rank 0 can name those that never come.
    fn fetch(self, root: &Process, deadline: Instant) -> Result<Option<String>> {
        let backoff = Backoff::up_to(Duration::from_millis(250));
        let mut value = ptr::null_mut();
        loop {
            // SAFETY: `root` and the key are valid, there are no options, and `value` is writable.
            match unsafe { (self.get)(root, KEY.as_ptr(), ptr::null(), 0, &mut value) } {
                PMIX_ERR_TIMEOUT | PMIX_ERR_NOT_FOUND if Instant::now() >= deadline => {
                    return Ok(None);
                }
                PMIX_ERR_TIMEOUT | PMIX_ERR_NOT_FOUND => thread::sleep(backoff.pause()),
                status => break check("PMIx_Get", status)?,
            }
        }
        // SAFETY: on success the caller owns a value from `malloc`, whose string, if it is one, is
        // null or terminated and also from `malloc`.
        unsafe {
            if value.is_null() || (*value).kind != PMIX_STRING || (*value).string.is_null() {
                return Err(failed(
                    "rank 0 posted something other than an address".into(),
                ));
            }
            let text = CStr::from_ptr((*value).string)
                .to_string_lossy()
                .into_owned();
            libc::free((*value).string.cast());
            libc::free(value.cast());
            Ok(Some(text))
        }
    }
}

impl Store for Pmix {
    fn share(&self, text: Option<String>, participant: Participant) -> Result<String> {
        let (pmix, deadline) = (*self, participant.deadline());
        match within(deadline, move || pmix.converse(text, deadline))? {
            Some(Ok(Some(text))) => Ok(text),
            Some(Err(error)) => Err(error),
            _ if participant.rank == 0 => Err(failed("the launcher does not answer".into())),
            _ => {
                let address = format!("the launcher's PMIx server on {}", net::host_name());
                Err(participant.timed_out(vec![0], address, "it posted no address"))
            }
        }
    }
}

/// PMIx calls block without a deadline, so they run on a thread that can be left behind.
fn within<T: Send + 'static>(
    deadline: Instant,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Option<T>> {
    let (sender, receiver) = mpsc::channel();
    let worker = thread::Builder::new()
        .name("gpucomm-pmix".into())
        .spawn(move || drop(sender.send(work())));
    let worker = worker.map_err(Error::io("start a thread for PMIx"))?;
    let result = receiver
        .recv_timeout(deadline.saturating_duration_since(Instant::now()))
        .ok();
    if result.is_some() {
        let _ = worker.join();
    }
    Ok(result)
}

fn finalize() {
    if let Some(Ok((pmix, _))) = USED.get() {
        // SAFETY: this matches a successful `PMIx_Init`, and the list of options is empty.
        unsafe { (pmix.finalize)(ptr::null(), 0) };
    }
}

/// The libpmix that the launcher runs on, which need not be on the library path.
fn launchers_copy() -> Option<PathBuf> {
    ancestry::processes().find_map(|folder| {
        let maps = fs::read_to_string(folder.join("maps")).ok()?;
        let mut paths = maps
            .lines()
            .filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..])));
        paths.find(|path| {
            path.file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with(SONAME))
        })
    })
}

fn check(call: &str, status: c_int) -> Result<()> {
    if status == 0 {
        Ok(())
    } else {
        Err(failed(format!("{call} returned {status}")))
    }
}

fn failed(problem: String) -> Error {
    Error::Launcher {
        channel: "PMIx",
        problem: problem + WITHOUT_PMIX,
    }
}
