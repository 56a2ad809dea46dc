"""Runs several local steps in one local activity, which saves a round trip to SDK Core for each.

The workflow schedules one local activity for each step, and does not know about batches. A *group*
is the local steps that one activation schedules. A *batch* is the groups that one local activity
runs: after each group, the activity gives the results to the workflow in an activation of its own,
and continues if the workflow then schedules nothing but local steps. A replay derives the same
activations from the batch's marker.
"""
