//! Says which side of a large transfer copies, and how.
//!
//! With both present they stage it, or copy it straight between their buffers at once, as the
//! receiver has asked. A receiver that gets no fragment pulls, and a sender whose fragments are not
//! read pushes. The helper takes its program's time, so it only does what the peer cannot.

use super::slot::CopyMode;

/// The thread that polls, and so whose time a copy takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// The program is waiting, or has asked for a progress thread.
    Program,
    /// The program computes.
    Helper,
}

/// One end of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferSide {
    Sender,
    Receiver,
}

/// All that decides one side's duty.
#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub side: TransferSide,
    pub caller: Caller,
    pub mode: CopyMode,
    /// Whether the kernel lets this side copy to and from the other.
    pub can_copy: bool,
    /// Whether the other side has stopped passing fragments.
    pub is_alone: bool,
}

/// What one side does next with a transfer that has unclaimed parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    Wait,
    /// Copy a part into shared memory, for the receiver to copy out.
    Stage,
    /// Copy a part straight into the receiver's buffer.
    Push,
    /// Copy a part straight from the sender's buffer.
    Pull,
    /// Ask the sender for another mode.
    Ask(CopyMode),
}

pub fn duty(situation: Situation) -> Duty {
    let Situation {
        side,
        caller,
        mode,
        can_copy,
        is_alone,
    } = situation;
    let may_be_pulled = matches!(mode, CopyMode::Stage | CopyMode::Push);
    let is_direct = can_copy && mode != CopyMode::StageOnly && (mode == CopyMode::Push || is_alone);
    match (side, caller) {
        (TransferSide::Sender, Caller::Program) if is_direct => Duty::Push,
        (TransferSide::Sender, Caller::Helper) if can_copy && may_be_pulled => Duty::Wait,
        (TransferSide::Sender, _) => Duty::Stage,
        (TransferSide::Receiver, _) if !may_be_pulled => Duty::Wait,
        (TransferSide::Receiver, _) if !can_copy => Duty::Ask(CopyMode::StageAlone),
        (TransferSide::Receiver, Caller::Helper) if mode == CopyMode::Stage => {
            Duty::Ask(CopyMode::Push)
        }
        (TransferSide::Receiver, Caller::Program) if is_direct => Duty::Pull,
        (TransferSide::Receiver, _) => Duty::Wait,
    }
}

#[cfg(test)]
mod tests {
    use super::Caller::{Helper, Program};
    use super::Duty::*;
    use super::TransferSide::{Receiver, Sender};
    use super::*;

    const MODES: [CopyMode; 4] = [
        CopyMode::Stage,
        CopyMode::Push,
        CopyMode::StageAlone,
        CopyMode::StageOnly,
    ];

    fn of(
        side: TransferSide,
        caller: Caller,
        mode: CopyMode,
        can_copy: bool,
        is_alone: bool,
    ) -> Duty {
        duty(Situation {
            side,
            caller,
            mode,
            can_copy,
            is_alone,
        })
    }

    #[test]
    fn every_situation_has_its_duty() {
        let (to_push, to_stage) = (Ask(CopyMode::Push), Ask(CopyMode::StageAlone));
        let (either, alone, together) = (&[false, true][..], &[true][..], &[false][..]);
        // The side, its caller, whether it can copy and is alone, and its duty in each of `MODES`.
        #[rustfmt::skip]
        let table = [
            (Sender,   Program, true,  together, [Stage,    Push,     Stage, Stage]),
            (Sender,   Program, true,  alone,    [Push,     Push,     Push,  Stage]),
            (Sender,   Program, false, either,   [Stage,    Stage,    Stage, Stage]),
            (Sender,   Helper,  true,  either,   [Wait,     Wait,     Stage, Stage]),
            (Sender,   Helper,  false, either,   [Stage,    Stage,    Stage, Stage]),
            (Receiver, Program, true,  together, [Wait,     Pull,     Wait,  Wait]),
            (Receiver, Program, true,  alone,    [Pull,     Pull,     Wait,  Wait]),
            (Receiver, Program, false, either,   [to_stage, to_stage, Wait,  Wait]),
            (Receiver, Helper,  true,  either,   [to_push,  Wait,     Wait,  Wait]),
            (Receiver, Helper,  false, either,   [to_stage, to_stage, Wait,  Wait]),
        ];
        for (side, caller, can_copy, cases, duties) in table {
            for &is_alone in cases {
                let found = MODES.map(|mode| of(side, caller, mode, can_copy, is_alone));
                assert_eq!(found, duties, "{side:?} {caller:?} {can_copy} {is_alone}");
            }
        }
    }

    #[test]
    fn a_transfer_moves_whenever_either_program_waits_for_it() {
        for (sender, receiver) in [(Program, Program), (Program, Helper), (Helper, Program)] {
            for (mut mode, case) in MODES
                .into_iter()
                .flat_map(|it| [0, 1, 2, 3].map(|n| (it, n)))
            {
                let (can_push, can_pull) = (case & 1 != 0, case & 2 != 0);
                if let Ask(asked) = of(Receiver, receiver, mode, can_pull, true) {
                    mode = asked;
                }
                let duties = [
                    of(Sender, sender, mode, can_push, true),
                    of(Receiver, receiver, mode, can_pull, true),
                ];
                assert!(duties.iter().any(|it| matches!(it, Stage | Push | Pull)));
            }
        }
    }
}
