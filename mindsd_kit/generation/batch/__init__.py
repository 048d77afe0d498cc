"""Many results into one folder, which a later run can resume."""
