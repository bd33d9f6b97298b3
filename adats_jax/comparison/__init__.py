"""`compare`: it joins fitting, evaluation and the report."""
