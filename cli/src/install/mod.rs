//! `gpucomm install`: a build that fits the driver, through the user's pip or conda.

mod installer;
mod plan;
mod store;

use std::env;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use gpucomm_locate::{Component, Install, Loader, Search};

use self::installer::{Installer, Source};
use self::plan::{Host, Plan};
use self::store::Store;
use crate::compat::Build;
use crate::find::title;
use crate::terminal::{print, quoted, say};

/// Install the build of NCCL or NVSHMEM that fits the driver, without root
///
/// The new copy replaces the one that this command installed before, once it is complete and has
/// been seen to load.
#[derive(clap::Args)]
#[command(disable_version_flag = true)]
pub(crate) struct Args {
    /// nccl, nvshmem or both
    #[arg(value_name = "LIB", required = true)]
    libraries: Vec<Component>,
    /// The installer to use [default: pip if there is one, else conda]
    #[arg(long, value_enum)]
    from: Option<Source>,
    /// A release (2.28.9) or a series (2.28) [default: the newest that is supported]
    #[arg(long, value_name = "V")]
    version: Option<Build>,
    /// The major version of CUDA to get a build for [default: chosen by the driver]
    #[arg(long, value_name = "MAJOR", value_parser = crate::compat::cuda)]
    cuda: Option<gpucomm_locate::Version>,
    /// Install into DIR/LIB [default: $GPUCOMM_PREFIX, or ~/.local/share/gpucomm]
    #[arg(long, value_name = "DIR")]
    prefix: Option<PathBuf>,
    /// Only load the libraries. This is the check, which runs apart so that it may crash
    #[arg(long, hide = true)]
    load_only: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    if args.load_only {
        return Ok(verdict(args.libraries.iter().try_for_each(|&library| {
            Ok(Loader::new(library).load().map(drop)?)
        })));
    }
    ensure!(
        !args.libraries.contains(&Component::Gdrcopy),
        "GDRCopy has no package. Build it from https://github.com/NVIDIA/gdrcopy, and set GDRCOPY_HOME."
    );
    ensure!(
        args.version.is_none() || args.libraries.len() == 1,
        "--version needs a single library"
    );
    let prefix = args
        .prefix
        .clone()
        .or_else(|| Search::new().install_prefix());
    let prefix = path::absolute(prefix.context("HOME is not set; give --prefix")?)
        .context("--prefix is empty")?;
    refuse_tilde(&prefix)?;
    Ok(verdict(install_all(&args, &prefix)))
}

fn verdict(result: Result<()>) -> ExitCode {
    result.map_or_else(crate::status::failure, |()| ExitCode::SUCCESS)
}

fn install_all(args: &Args, prefix: &Path) -> Result<()> {
    let installer = Installer::find(args.from)?;
    let host = Host::detect(installer.source == Source::Conda);
    let cuda = args.cuda.map(|cuda| cuda.major);
    let plans = args
        .libraries
        .iter()
        .map(|&library| Plan::new(library, args.version, cuda, &host));
    let plans = plans.collect::<Result<Vec<_>>>()?;
    let store = Store::open(prefix)?;
    for plan in plans {
        let library = plan.component;
        let home = store.home(library);
        let install = install(&plan, &installer, &store).with_context(|| {
            let home = home.display();
            format!("{library} was not installed, and {home} is unchanged")
        })?;
        print(&format!(
            "Installed {} in {}\n",
            title(&install),
            home.display()
        ))?;
        for copy in store.replaced(library) {
            let copy = copy.display();
            print(&format!(
                "Kept an earlier copy for running jobs. When they have ended, remove {copy}\n"
            ))?;
        }
        print(&advice(library, &home))?;
    }
    Ok(())
}

fn install(plan: &Plan, installer: &Installer, store: &Store) -> Result<Install> {
    let library = plan.component;
    let staging = store.stage(library)?;
    say(format_args!(
        "Installing {library} for CUDA {} ({})",
        plan.cuda, plan.reason
    ));
    let home = installer.install(plan, staging.path())?;

    let search = Search::new()
        .env_clear()
        .driver(None)
        .env(library.variable("HOME"), &home)
        .env(gpucomm_locate::ALLOW_INCOMPATIBLE, "1");
    let Ok(install) = search.find(library).chosen else {
        let soname = library.sonames()[0];
        bail!("the package has no {soname} for this machine");
    };
    store::add_unversioned_names(install.lib_dir())?;

    say("Checking that it loads");
    let mut check = Command::new(env::current_exe()?);
    check
        .args(["install", "--load-only", library.id()])
        .env(library.variable("LIB_DIR"), install.lib_dir());
    installer
        .supervise(&mut check)
        .context("it does not load")?;
    store.publish(library, staging, &home)?;
    Ok(install)
}

/// What to set, if a build would not choose the new copy.
fn advice(library: Component, home: &Path) -> String {
    let search = Search::new();
    let variable = ["LIB_DIR", "HOME"].map(|suffix| library.variable(suffix));
    let mut text = match search.find(library).chosen {
        Ok(chosen) if chosen.library.starts_with(home) => return String::new(),
        Ok(chosen) => format!(
            "{} from {} comes before it. To use the new one:\n",
            title(&chosen),
            chosen.origin
        ),
        Err(_) => "To use it:\n".into(),
    };
    if env::var_os(&variable[0]).is_some_and(|value| !value.is_empty()) {
        text += &format!("  unset {}\n", variable[0]);
    }
    text + &format!("  export {}={}\n", variable[1], quoted(home.display()))
}

/// No shell expands the `~` of `--option=~/x`, or of a Dockerfile's variable. A folder of that name
/// invites `rm -r ~`.
pub(crate) fn refuse_tilde(folder: &Path) -> Result<()> {
    let here = env::current_dir().unwrap_or_default();
    let relative = folder.strip_prefix(here).unwrap_or(folder);
    ensure!(
        !relative.as_os_str().as_encoded_bytes().starts_with(b"~"),
        "no shell has expanded the ~ in {}; write $HOME or the full path in its place",
        relative.display()
    );
    Ok(())
}
