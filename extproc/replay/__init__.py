"""Plays a trace against simulated engines in virtual time, with the shipped picker or with another router's policy.

rows         One request of a trace file.
formats      Reads each kind of trace file into rows.
bodies       Turns a logged OpenAI request into such a row, by tokenizing it.
trace        Checks the rows, infers their block size, and schedules them.
simulation   Runs one policy, and searches for the engines that it needs. Start here.
shipped      The shipped picker as a policy.
baselines    The other routers' policies.
router       What every policy is given.
engine       The model of an engine.
calibration  Estimates that model from a live engine's metrics.
timeline     Virtual time.
plots        Draws the results.
"""
