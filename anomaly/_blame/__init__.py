"""From the ledger's findings to a report: which one is harm, and where its origin lies."""
