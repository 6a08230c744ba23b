"""Runs beside the job: claim, lease, notice, stall watch, workspace, exit record.

It travels with the job, so it needs only the standard library of Python 3.8, and imports its own modules
relatively, to work under any package name. It starts once per job, and imports are most of that cost. So a plain
job on Slurm loads little beyond `os`: `lean`, `quickjson` and `spawning` stand in for the rest.
"""
