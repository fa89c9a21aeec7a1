"""χ and every statistic. `study.analyse` goes from a dictionary's records to its tables.

`documents` and `views` decide who is compared with whom, `passes` and `measures` read the records
into dictionary-sized sums, and the rest are functions of those arrays.
"""
