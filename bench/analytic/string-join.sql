SELECT c_mktsegment, count(*) FROM customer JOIN supplier ON substr(c_phone, 1, 10) = substr(s_phone, 1, 10) GROUP BY c_mktsegment
