"""`monitor`: has there been label shift or covariate shift, and how accurate is the classifier now?"""
