def hot_function(count)
  sum = i = 0
  sum = (sum * 31 + (i += 1)) & 0xffffff while i < count
  sum
end

until_time = Time.now + 1.5
hot_function(10_000) while Time.now < until_time
