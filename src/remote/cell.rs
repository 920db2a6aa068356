//! A reference, as its owner keeps it.

use std::sync::{Arc, Mutex};

use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::heap::Token;
use ringleader_shm::lock;

use crate::node::{Effects, Message, Node, Object, Outcome, Peer};
use crate::protocol::{Label, Role, code, failure, verb};
use crate::{Error, ErrorKind, Result};

struct Cell {
    /// The owner's own hold.
    anchor: Token,
    /// Who submitted the job that will set it.
    maker: Option<Arc<Peer>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    outcome: Option<Outcome>,
    waiters: Vec<(Arc<Peer>, Message)>,
}

/// Every message about a reference brings its token, so whichever comes first makes the cell.
pub(crate) fn create(node: &Arc<Node>, payload: &Payload) -> Result<Option<Arc<dyn Object>>> {
    payload.check()?;
    let label = Label::at_end_of(payload).filter(|it| matches!(it.role, Role::Result | Role::Slot));
    let (Some(label), Some(Attachment::Token(token))) = (label, payload.attachments().last())
    else {
        return Ok(None);
    };
    let maker = (label.role == Role::Result).then(|| node.peer_for(label.maker));
    Ok(Some(Arc::new(Cell { anchor: token.duplicate()?, maker, state: Mutex::default() })))
}

fn answer(outcome: &Outcome, to: &Peer, question: Message, effects: &mut Effects) {
    match outcome {
        Err(error) => effects.refuse(to, question.number, error),
        Ok(value) if question.verb & !verb::AT_ONCE == verb::READ => {
            effects.answer(to, question.number, code::DONE, 0, value.share());
        }
        Ok(_) => effects.reply(to, question.number, code::DONE),
    }
}

impl State {
    /// False if it has its outcome already.
    fn set(&mut self, outcome: impl FnOnce() -> Outcome, effects: &mut Effects) -> bool {
        if self.outcome.is_some() {
            return false;
        }
        let outcome = self.outcome.insert(outcome());
        self.waiters
            .drain(..)
            .for_each(|(peer, question)| answer(outcome, &peer, question, effects));
        true
    }
}

impl Cell {
    fn check_maker(&self, state: &mut State, effects: &mut Effects) {
        if let Some(maker) = self.maker.as_ref().filter(|maker| !maker.is_alive()) {
            let why = "it ended before a job that it had submitted for a reference";
            state.set(|| Err(Error::new(ErrorKind::WorkerDied, why).on_worker(maker.id)), effects);
        }
    }
}

impl Object for Cell {
    fn handle(&self, from: &Peer, message: Message, payload: &mut Payload, effects: &mut Effects) {
        let _token = payload.pop();
        let mut state = lock(&self.state);
        let mut value = || payload.check().map(|()| std::mem::take(payload)).map_err(Error::from);
        match message.verb {
            verb::EXPECT => {}
            verb::KEEP => drop(state.set(value, effects)),
            verb::FAIL => drop(state.set(|| Err(failure::decode(payload)), effects)),
            verb::SET => match value().map(|value| state.set(|| Ok(value), effects)) {
                Ok(true) => effects.reply(from, message.number, code::DONE),
                Ok(false) => effects.refuse(
                    from,
                    message.number,
                    &Error::invalid("the reference is already set"),
                ),
                Err(error) => effects.refuse(from, message.number, &error),
            },
            verb::WITHDRAW => {
                let is_it = |it: &mut (Arc<Peer>, Message)| {
                    it.0.id == from.id && it.1.number == message.number
                };
                for _ in state.waiters.extract_if(.., is_it) {
                    effects.reply(from, message.number, code::NOT_NOW);
                }
            }
            verb => {
                self.check_maker(&mut state, effects);
                match &state.outcome {
                    Some(outcome) => answer(outcome, from, message, effects),
                    None if verb & verb::AT_ONCE != 0 => {
                        effects.reply(from, message.number, code::NOT_NOW)
                    }
                    None => state.waiters.push((from.handle(), message)),
                }
            }
        }
    }

    fn review(&self, effects: &mut Effects) -> bool {
        let mut state = lock(&self.state);
        state.waiters.retain(|waiter| waiter.0.is_alive());
        self.check_maker(&mut state, effects);
        let is_needed = !self.anchor.is_alone();
        if !is_needed {
            // Their withdrawals may still be on their way, and would find nothing.
            state
                .waiters
                .drain(..)
                .for_each(|(peer, it)| effects.reply(&peer, it.number, code::NOT_NOW));
        }
        is_needed
    }

    fn holds_data(&self) -> bool {
        true
    }
}
