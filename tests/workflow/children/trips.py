"""A trip that books a hotel through a child flow, pays, and is then confirmed. Most of it can be undone."""

from types import SimpleNamespace

from vidima import END, FAIL, START, Append, Flow, Input, Patch, Replace, State


class Stay(State):
    city: Input[str]
    room: Replace[str] = ""


class Trip(State):
    city: Input[str] = "Oslo"
    room: Replace[str] = ""
    note: Replace[str] = ""
    undone: Append[str]


def trips(*, child_gate=False, fallback=False, rejected=FAIL):  # noqa: C901
    """`did` lists the effects as they happen. `faults` has, by node, the errors that its next attempts raise."""
    did, faults = [], {}
    stay, trip = Flow("stay", Stay), Flow("trip", Trip)

    def act(node, what):
        if faults.get(node):
            raise faults[node].pop(0)
        did.append(what)

    @stay.non_idempotent()
    def unbook(state, ctx):
        act("unbook", f"unbook {state.room}")
        return Patch()

    @stay.non_idempotent(writes=[Stay.room], undo=unbook)
    def book(state, ctx):
        act("book", f"book {state.city}")
        return Stay.room.set(f"{state.city} 12")

    @stay.idempotent(attempts=1)
    def check(state, ctx):
        if faults.get("check"):
            raise faults["check"].pop(0)
        return Patch()

    if child_gate:
        review = stay.gate("review", subject=Stay.room, independent=True)
        stay.chain(START, book, check, review)
        stay.outcomes(review, approved=END, rejected=rejected)
    else:
        stay.chain(START, book, check, END)

    @trip.idempotent(writes=[Trip.undone])
    def release(state, ctx):
        act("release", "release")
        return Trip.undone.add("hold")

    @trip.idempotent(undo=release)
    def hold(state, ctx):
        act("hold", "hold")
        return Patch()

    hotel = trip.call(
        "hotel",
        stay,
        inputs=lambda state: {"city": state.city},
        into=lambda child: Trip.room.set(child.room),
        writes=[Trip.room],
    )

    @trip.non_idempotent(writes=[Trip.undone])
    def refund(state, ctx):
        act("refund", "refund")
        return Trip.undone.add("pay")

    @trip.non_idempotent(undo=refund)
    def pay(state, ctx):
        act("pay", "pay")
        return Patch()

    @trip.idempotent()
    def mail(state, ctx):
        act("mail", "mail")
        return Patch()

    confirm = trip.gate("confirm", subject=Trip.room)
    trip.chain(START, hold, hotel, pay, mail, confirm)
    trip.outcomes(confirm, approved=END, rejected=rejected)
    if fallback:

        @trip.pure(writes=[Trip.note])
        def do_without(state, ctx):
            return Trip.note.set(ctx.failure.reason)

        trip.fallback(hotel, error=do_without)
        trip.chain(do_without, END)
    return SimpleNamespace(flow=trip, child=stay, did=did, faults=faults, hotel=hotel, book=book)


DONE = ["hold", "book Oslo", "pay", "mail"]
UNDONE = ["unbook Oslo 12", "refund", "release"]


class Tour(State):
    cities: Input[list[str]]
    rooms: Append[str]


def tour(child, **options):
    """One child for each city."""
    flow = Flow("tour", Tour, **options)
    hotel = flow.call(
        "hotel",
        child,
        inputs=lambda state, ctx: {"city": ctx.item(Tour.cities)},
        into=lambda child: Tour.rooms.add(child.room),
        writes=[Tour.rooms],
    )
    confirm = flow.gate("confirm", subject=Tour.rooms)
    flow.map(START, over=Tour.cities, to=hotel, join=confirm)
    flow.chain(hotel, confirm)
    flow.outcomes(confirm, approved=END, rejected=FAIL)
    return flow


def searching(tool, **options):
    """A child that makes one tool call."""
    flow = Flow("search", Stay, **options)

    @flow.recorded(writes=[Stay.room])
    def search(state, ctx):
        return Stay.room.set(ctx.call(tool, state.city))

    flow.chain(START, search, END)
    return flow
