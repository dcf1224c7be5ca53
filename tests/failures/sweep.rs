//! Runs a workload once for each call that it makes, with that call failing.

use std::cell::{Cell, RefCell};

use kvferry::{Context, ContextOptions, Result};

use crate::census::Census;
use crate::common::driver::current_context;
use crate::common::rig::{MIB, PATIENCE};
use crate::faults::{Case, Fault, Function, Source};
use crate::workloads::Workload;

/// By default one in this many cases runs.
const SHARE: usize = 40;

/// One run of a workload.
pub struct Trial<'a> {
    /// A sound context, for setting up and for checking.
    pub bench: Context,
    context: Context,
    source: Source,
    case: Cell<Option<&'a Case>>,
    reached: Cell<bool>,
    /// The calls that the risky part made.
    calls: RefCell<Vec<(Function, u64)>>,
}

impl Trial<'_> {
    /// A context like the one that [`Self::risk`] gives.
    pub fn open(device: Option<u32>) -> Result<Context> {
        let mut options = ContextOptions::default();
        (options.threads, options.staging_bytes) = (2, MIB);
        Context::new(device, &options)
    }

    /// The one part of a workload in which a call fails. `work` calls nothing but the library.
    ///
    /// A ruined GPU is mended only after the context is freed, with all else that `work` does not return.
    pub fn risk<T>(&self, work: impl FnOnce(&Context) -> Result<T>) -> Result<T> {
        let (case, before) = (self.case.take(), self.source.calls());
        let doomed = case.filter(|case| case.is_fatal()).map(|_| Self::open(Some(0)).unwrap());
        let context = doomed.as_ref().unwrap_or(&self.context);
        case.inspect(|case| case.arm());
        let result = work(context);
        context.drain(PATIENCE).unwrap();
        drop(doomed);
        self.reached.set(self.reached.get() | case.is_some_and(Case::disarm));
        let earlier = |function: &Function| before.iter().find(|(each, _)| each == function).map_or(0, |found| found.1);
        let made =
            self.source.calls().into_iter().map(|(function, calls)| (function.clone(), calls - earlier(&function)));
        self.calls.replace(made.collect());
        assert_eq!(current_context(), 0, "a CUDA context was left current");
        result
    }
}

/// Where a sweep is: the number of a workload, and of a case in it.
pub type Place = (usize, usize);

pub struct Sweep<'a> {
    pub source: Source,
    pub faults: &'a [Fault],
    /// What the description of a case must start with, or `None` for a share of them.
    pub wanted: Option<&'a str>,
}

impl Sweep<'_> {
    /// Runs the cases that come after `done`. Each prints its place and description, and then how it ended.
    pub fn run(&self, workloads: &[Workload], done: Place) {
        for (number, workload) in workloads.iter().enumerate().skip(done.0) {
            let name = format!("{}: ", workload.name);
            if self.wanted.is_some_and(|wanted| !name.starts_with(wanted) && !wanted.starts_with(&name)) {
                continue;
            }
            println!("case {} 0 {name}nothing fails", number + 1);
            for (place, case) in (1..).map(|at| (number, at)).zip(self.cases(workload)) {
                let description = format!("{name}{case}");
                if place > done && self.wanted.map_or(is_in_share(place), |wanted| description.starts_with(wanted)) {
                    println!("case {} {} {description}", place.0, place.1);
                    let outcome = self.without_leaks(workload, &case);
                    println!("{}", outcome.map_or("unreached", |failed| if failed { "error" } else { "right" }));
                }
            }
        }
    }

    /// Each call of a run in which nothing fails, with each fault.
    fn cases(&self, workload: &Workload) -> Vec<Case> {
        let (trial, mut cases) = (self.trial(None), Vec::new());
        (workload.run)(&trial).unwrap();
        for (function, calls) in trial.calls.take() {
            for &fault in self.faults {
                cases.extend((1..=calls).map(|nth| Case { function: function.clone(), nth, fault }));
            }
        }
        cases
    }

    fn trial<'a>(&'a self, case: Option<&'a Case>) -> Trial<'a> {
        let [bench, context] = [0; 2].map(|_| Trial::open(Some(0)).unwrap());
        let (reached, calls) = Default::default();
        Trial { bench, context, source: self.source, case: Cell::new(case), reached, calls }
    }

    /// The heap may grow once, as tables that stay are made or enlarged. A leak grows it every time.
    fn without_leaks(&self, workload: &Workload, case: &Case) -> Option<bool> {
        let mut growth = [0; 4];
        for grown in &mut growth {
            let census = Census::take();
            let outcome = self.attempt(workload, case);
            *grown = census.check();
            if *grown <= 0 {
                return outcome;
            }
        }
        panic!("the heap grew in every run, by {growth:?} bytes");
    }

    /// Whether the case ended in an error, or `None` if its call was not reached.
    fn attempt(&self, workload: &Workload, case: &Case) -> Option<bool> {
        let trial = self.trial(Some(case));
        let result = (workload.run)(&trial);
        if let Err(error) = &result {
            assert!(trial.reached.get(), "nothing was made to fail, but: {error}");
            assert!(case.explains(error), "this {:?} does not tell its cause: {error}", error.kind());
        }
        if !case.is_fatal() {
            (workload.run)(&trial).expect("the context is still usable");
        }
        trial.reached.get().then_some(result.is_err())
    }
}

/// Scattered, so that no function or fault is always passed over.
fn is_in_share((workload, case): Place) -> bool {
    fastrand::Rng::with_seed((workload << 32 | case) as u64).usize(..SHARE) == 0
}
