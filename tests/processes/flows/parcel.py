from vidima import END, START, Flow, Replace, State


class Parcel(State):
    signed_by: Replace[str]


flow = Flow("parcel", Parcel)
flow.chain(START, flow.wait("delivery", into=Parcel.signed_by), END)
