# The maximum id length that Temporal's SQL schemas support.
limit.maxIDLength:
  - value: 255
# List a saga as BLOCKED after 2 failed workflow tasks. The default of 5 takes about a minute.
system.numConsecutiveWorkflowTaskProblemsToTriggerSearchAttribute:
  - value: 2
