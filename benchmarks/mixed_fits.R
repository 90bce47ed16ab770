# lme4's REML fit of one mixed model, from Parquet to its estimates. It reads and prints the same JSON as mixed_fits.py.

suppressPackageStartupMessages(library(lme4))
job <- jsonlite::fromJSON(commandArgs(trailingOnly = TRUE)[1])

fit_once <- function() {
  columns <- c(job$target, job$features, job$keys)
  files <- lapply(job$paths, nanoparquet::read_parquet, col_select = columns)
  rows <- if (length(files) == 1) files[[1]] else do.call(rbind, files)
  # The derivatives at the optimum serve only lme4's convergence warnings.
  fit <- lmer(as.formula(job$formula), rows, REML = TRUE, control = lmerControl(calc.derivs = FALSE))
  spreads <- VarCorr(fit)[job$keys]
  list(
    mean = unname(fixef(fit)),
    se = unname(sqrt(diag(as.matrix(vcov(fit))))),
    noise = sigma(fit),
    sd = unlist(lapply(spreads, attr, "stddev"), use.names = FALSE),
    correlation = unlist(lapply(spreads, attr, "correlation"), use.names = FALSE)
  )
}

laps <- c()
for (lap in seq_len(job$laps)) {
  laps[lap] <- system.time(estimates <- fit_once())[["elapsed"]]
  if (laps[lap] > job$long_seconds) break
}
peak <- as.numeric(gsub("\\D", "", grep("^VmHWM", readLines("/proc/self/status"), value = TRUE)))
cat(jsonlite::toJSON(list(laps = laps, peak_kib = jsonlite::unbox(peak), estimates = estimates), digits = NA), "\n")
