from vidima import END, START, Append, Flow, State


class Parcel(State):
    signed_by: Append[str]


flow = Flow("parcel", Parcel)
flow.chain(START, flow.wait("delivery", into=Parcel.signed_by), END)
