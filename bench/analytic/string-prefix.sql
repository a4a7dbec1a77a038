SELECT upper(substr(l_comment, 1, 4)) AS prefix, count(*) AS lines FROM lineitem WHERE l_linenumber = 3 GROUP BY 1 ORDER BY lines DESC, prefix LIMIT 15
