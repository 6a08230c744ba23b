"""Choose the clue that is the cause, which is often neither the first nor the last."""

from collections.abc import Sequence

from outrider.diagnosis import shapes
from outrider.diagnosis.clues import Clue, Collector
from outrider.diagnosis.rulebook import Kind

_ERRORS: tuple[Kind, ...] = ("firm", "bug", "plain", "follow-on", "vague")  # most telling first
_FAULTS: tuple[Kind, ...] = ("hard", "transient", "presumed")
_UNSPECIFIC = ("error", "exception", "not-loaded")  # causes that name no mistake

_OWN_STEPS = 2  # lines of progress that show that the same process went on
_ANY_STEPS = 50  # and that the job did, though its other ranks may run on for a while after one has died
_NEAR = 3  # unrelated lines between a fault and what it explains


def decide(found: Collector) -> Clue | None:
    general = found.general.clues()
    tests = [clue for scope in found.tests.values() if (clue := _cause(scope.clues(), found.all_steps))]
    outside = _cause(general, found.all_steps)
    if outside and outside.kind == "configured":
        return outside
    # One test that failed on its own merits fails every retry too.
    own_merits = [clue for clue in tests if clue.signature.verdict == "user" and clue.kind not in ("vague", "remark")]
    faults = [clue for clue in tests if clue.kind in (*_FAULTS, "configured")]
    if own_merits or faults:
        return (own_merits or faults)[0]
    return _cause(sorted(general + tests, key=lambda clue: clue.position), found.all_steps) if tests else outside


def _cause(clues: Sequence[Clue], all_steps: int) -> Clue | None:
    errors = [clue for clue in clues if clue.kind in _ERRORS and _error_stands(clue, clues, all_steps)]
    for rule in _of_kinds(clues, "configured"):
        if not any(error.position > rule.position and _went_on(rule, error) for error in errors):
            return rule
    for fault in _of_kinds(clues, *_FAULTS):
        if _fault_stands(fault, errors, all_steps) and not any(_outweighs(each, fault, errors) for each in errors):
            return fault
    if errors:
        return min(errors, key=lambda error: (is_past(error, all_steps), error.soft, _ERRORS.index(error.kind)))
    symptoms = [clue for clue in _of_kinds(clues, "symptom") if not is_past(clue, all_steps)]
    if symptoms:
        return min(symptoms, key=lambda symptom: symptom.soft)
    return next((clue for clue in reversed(clues) if clue.kind == "remark" and not clue.soft), None)


def _of_kinds(clues: Sequence[Clue], *kinds: Kind) -> list[Clue]:
    return [clue for kind in kinds for clue in clues if clue.kind == kind]


def is_past(clue: Clue, all_steps: int) -> bool:
    """Whether the program got over it."""
    speaker = clue.speaker
    own_steps = 1 if clue.soft else _OWN_STEPS
    return (
        speaker.recovered > clue.position
        or speaker.steps - clue.steps >= own_steps
        or all_steps - clue.all_steps >= _ANY_STEPS
    )


def _went_on(earlier: Clue, later: Clue, own_steps: int = 1) -> bool:
    """Whether the program did any work between the two."""
    if earlier.position < earlier.speaker.recovered < later.position:
        return True
    if earlier.speaker is later.speaker:
        return later.steps - earlier.steps >= own_steps
    return later.all_steps - earlier.all_steps >= _ANY_STEPS


def _error_stands(error: Clue, clues: Sequence[Clue], all_steps: int) -> bool:
    if error.soft:
        return error.kind in ("firm", "vague") and not is_past(error, all_steps)
    if _is_grumble(error) and is_past(error, all_steps):
        return False
    if all_steps - error.all_steps >= _ANY_STEPS and clues[-1].all_steps - error.all_steps >= _ANY_STEPS:
        return False  # something else went wrong much later
    says_little = error.kind == "vague" or (error.kind != "bug" and error.signature.cause == "exception")
    wraps_symptom = says_little and any(
        clue.kind == "symptom" and clue.chain == error.chain and clue.position < error.position for clue in clues
    )
    return not wraps_symptom


def _is_grumble(error: Clue) -> bool:
    """Scripts print "No such file" all the time, and go on."""
    return error.kind == "follow-on" and not error.raised


def _fault_stands(fault: Clue, errors: Sequence[Clue], all_steps: int) -> bool:
    if fault.kind == "hard":
        return not (fault.soft and is_past(fault, all_steps))
    if is_past(fault, all_steps):
        return False
    if not fault.soft or fault.raised:
        return True
    # A warning counts only where it is the last word, or where the program then gives up.
    return _gave_up(fault, errors) or fault.speaker.chatter == fault.chatter


def _gave_up(fault: Clue, errors: Sequence[Clue]) -> bool:
    return any(
        error.kind == "vague" and not error.soft and error.position > fault.position and _is_near(fault, error)
        for error in errors
    )


def _outweighs(error: Clue, fault: Clue, errors: Sequence[Clue]) -> bool:
    if error.kind == "vague" or error.soft:
        return False
    if fault.kind == "presumed" and error.position < fault.position and _gives_reason(error, fault):
        return True
    if error.chain == fault.chain:
        met_while_handling_a_bug = error.kind == "bug" and error.position < fault.position and error.raised
        return error.kind == "firm" or (met_while_handling_a_bug and not shapes.LOOK_UP.search(error.text))
    if error.position < fault.position:
        only_announces = _is_grumble(error) or _is_heading(error, fault)
        if _went_on(error, fault, _OWN_STEPS) or (only_announces and not fault.soft):
            return False
        return fault.soft or fault.kind != "hard" or error.kind in ("firm", "bug")
    if (fault.soft and not _gave_up(fault, errors)) or _went_on(fault, error):
        return True
    if error.signature.cause == "time-limit" and not fault.soft and fault.chatter == error.chatter:
        return False  # the fault hung the job
    if fault.kind == "hard":
        return not fault.raised and (error.kind in ("firm", "bug") or _ran_without_gpu(fault, error))
    if error.kind == "plain" and error.chatter == fault.chatter and shapes.is_last_try(fault.text):
        return False
    # What a failed download leaves missing is missed at once, and then by every later step.
    return error.kind != "follow-on" or not any(
        other.kind in ("follow-on", "vague") and other.position > fault.position and _is_near(fault, other)
        for other in errors
    )


def _ran_without_gpu(fault: Clue, error: Clue) -> bool:
    """Many programs look for a driver, complain, and then fail on the CPU for a reason of their own."""
    names_mistake = error.raised and (error.kind == "plain" or error.signature.cause not in _UNSPECIFIC)
    return fault.signature.cause == "gpu-driver" and names_mistake and not shapes.ABOUT_DEVICES.search(error.text)


def _is_heading(error: Clue, fault: Clue) -> bool:
    """An exception that only says that a step failed may give its reason just below."""
    says_little = error.kind == "follow-on" and error.signature.cause in _UNSPECIFIC
    reach = _NEAR + 1 if error.text.endswith(":") else 1
    return says_little and error.speaker is fault.speaker and fault.line - error.line <= reach


def _gives_reason(error: Clue, failure: Clue) -> bool:
    return error.signature.cause not in _UNSPECIFIC and failure.chatter - error.chatter <= _NEAR


def _is_near(fault: Clue, error: Clue) -> bool:
    """A program that prints a traceback and then anything else has survived it."""
    return error.chatter - fault.chatter <= (0 if fault.raised and error.kind == "follow-on" else _NEAR)
