-- For wrk: sends each request as the next client, and reports the totals as JSON.
-- Its arguments are a file with one address a line, and the number of the first client.

local requests, sent = {}, 0

function init(args)
    for address in io.lines(args[1]) do
        wrk.headers["X-Forwarded-For"] = address
        requests[#requests + 1] = wrk.format()
    end
    sent = tonumber(args[2])
end

function request()
    sent = sent + 1
    return requests[sent % #requests + 1]
end

function done(summary)
    local errors = summary.errors
    io.stderr:write(string.format("[%d, %d, %d, %d]", summary.duration, summary.requests,
        errors.status, errors.connect + errors.write + errors.timeout))
end
