//! How a session's run waits for the one before it, and hands its state to the next.

use ringmail_devices::{ErrorKind, Failure};

use super::LoadedNet;
use super::request::RunRequest;
use crate::admission::permits::Queueing;
use crate::control::decision::Control;
use crate::state::binding::Binding;

impl LoadedNet {
    /// Whether a session that began now would get this binding.
    pub fn is_current(&self, binding: &Binding) -> bool {
        self.context.bindings().at_hand().is_some_and(|current| current.id() == binding.id())
    }

    /// If the request is a session's, waits for its turn and gives it the session's state and binding.
    ///
    /// The turn ends just before the caller is answered. A failed run need not drain first, as it only reads the state.
    pub(super) async fn take_turn(&self, control: &Control, request: &mut RunRequest) -> Result<(), Failure> {
        let (Some(step), Some(session)) = (request.step().cloned(), &mut request.session) else { return Ok(()) };
        let turn = match step.line().try_enter() {
            Some(turn) => turn,
            // The run that has the turn may be the op's own, or may need the op's worker.
            None if request.parent.is_some() => {
                return Err(Failure::new(ErrorKind::Op, "an op cannot run a session that has a run under way"));
            }
            None => {
                let queueing = if request.no_wait { Queueing::Never } else { Queueing::IfRoom };
                let (turn, accepted) = self.admission.wait_in_line(step.line(), queueing).await?;
                session.accepted = Some(accepted);
                turn
            }
        };
        let mut state = step.begin(&mut request.inputs);
        if state.binding.is_none() {
            state.binding = Some(self.binding().await?);
        }
        (session.binding, session.gpu_pages) = (state.binding.clone(), step.gpu_pages());
        control.before_answer(move |answer| {
            let committed = answer.as_ref().map_or(Ok(()), |finished| step.commit(&state, &finished.outputs));
            if let Err(failure) = committed {
                *answer = Err(failure);
            }
            drop(turn);
        });
        Ok(())
    }
}
