-- nbdev links each signature to the repository, whose address it does not know. The lessons show the source in place.
function Link(link)
  if link.target:find("/blob/main/hw5lib/", 1, true) then return {} end
end
