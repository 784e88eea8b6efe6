# The fixture plugin's checks are for the suite to run, not for this test run.
collect_ignore = ["vendor"]
