"""Five common shapes of a flow, each in ordinary nodes. They ask the model that VIDIMA_MODEL names."""
