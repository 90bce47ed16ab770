"""How a `Solver` lays out its arrays, and what passes between it and the row kernels."""

# The cells for one group and target, which the row kernels index directly.
STATUS = 0  # of the whole group, in its first target's cells
COUNT = 1  # the rows, after forgetting
DOF_USED = 2  # what the coefficients take from the count to leave the degrees of freedom
NOISE_USED = 3  # the same for the number that divides the misfit to give the noise variance
NOISE_SD = 4  # NaN where it is integrated out
PRIOR_LEFT = 5  # log2 of the share of the prior that has not faded with the data
CONSTANT = 6  # the value of a target that the tuning has never seen vary, and otherwise NaN
DUE = 7  # the count at which the automatic prior is tuned again. NaN under a stated prior.
FACTOR = 8  # from here: the `Cholesky` of the data and the prior together

# The values of STATUS. Each implies the one before it, from CURRENT on.
STALE = 0
CURRENT = 1
DETERMINED = 2
QUICK = 3  # the factor alone gives a prediction

# The cells of one group's schedule.
HELD = 0
LEFT = 1  # rows until the prior is tuned again
RENEWAL = 2  # what happens when no rows are left
WIDENED_AT = 3  # the rows before the last new level
DORMANT = 4  # from here: the value of each feature that the tuning has never seen vary, and NaN for the others

# The values of RENEWAL.
AT_ONCE = 0  # the factor goes stale, and whoever needs it next tunes the prior and builds it again
ON_REQUEST = 1  # the factor stays, and the row kernel asks for a successor to be built in the background
UNDER_WAY = 2  # that is being done, so the row kernel takes only the rows that it has been given leave for

# What the row kernel returns. In all but the first case it has changed nothing.
DONE = 0
REFUSED = 1  # a value is unusable
UNPREPARED = 2  # the factor is stale
FULL = 3  # the recent summary should be settled
WOKEN = 4  # a dormant feature differs in this row
EXPIRED = 5  # no rows are left
