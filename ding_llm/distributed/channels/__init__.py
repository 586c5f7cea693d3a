"""What the learner and its collectors tell each other. Each of the three kinds of message has one channel.

- `Experiences` go from a collector to the learner.
- `Weights` go from the learner to the collectors. A pool sends only adapters so. For a whole model it sends an
  `Update`, after which its layers follow by `broadcast`. An exchanger cannot, as it never waits for its receivers.
- `LearnerCounters`, such as `train_iter`, go from the learner to the collectors.

The workers of a `WorkerPool` and the exchangers of `Parallel.runner` send the same messages. Peers send all three
through their `Link`. A pool sends only weights that way: counters go out with a job, and experiences come back as its
result, so that the job of a worker that dies can be given to another.
"""

from .link import Channel

EXPERIENCES = Channel("experiences")
WEIGHTS = Channel("weights", latest_only=True)
COUNTERS = Channel("counters", latest_only=True)
