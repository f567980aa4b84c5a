"""Which of a table's rows a filter, a split or a deletion leaves."""
