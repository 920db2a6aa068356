# Julia's Distributed as a contender. `src/scripted.rs` describes the requests and the answers.

using Distributed

const SAMPLE = 200_000_000

function report(times)
    sort!(times)
    at(quantile) = times[ceil(Int, quantile * length(times))]
    println(at(0.5), " ", at(0.99), " ", length(times) > 1 ? 1e9 * length(times) / sum(times) : NaN)
end

function timed(operation)
    began = time_ns()
    operation()
    time_ns() - began
end

function repeated(operation)
    operation()
    times, began = UInt64[], time_ns()
    while time_ns() - began < SAMPLE
        push!(times, timed(operation))
    end
    times
end

function report_rate(batch, count)
    times = repeated(batch)
    println("NaN NaN ", 1e9 * count * length(times) / sum(times))
end

function staff(count)
    lacking = count - (nprocs() - 1)
    lacking > 0 && addprocs(lacking)
    workers()[1:count]
end

const work = nanos -> begin
    began = time_ns()
    while time_ns() - began < nanos end
end

const produce = channel -> foreach(n -> put!(channel, ntuple(_ -> n, 8)), 1:1000)

function sample(request, arguments...)
    if request == "call"
        worker = only(staff(1))
        report(repeated(() -> @assert remotecall_fetch(+, worker, 1, 2) == 3))
    elseif request == "map"
        pool, jobs = CachingPool(staff(2)), fill(1000 * parse(Int, arguments[1]), 1000)
        report_rate(() -> pmap(work, pool, jobs), length(jobs))
    elseif request == "channel"
        worker, channel = only(staff(1)), RemoteChannel(() -> Channel{NTuple{8,Int}}(1024))
        report_rate(1000) do
            remote_do(produce, worker, channel)
            foreach(_ -> take!(channel), 1:1000)
        end
    elseif request == "start"
        nprocs() > 1 && rmprocs(workers())
        time = timed(() -> remotecall_fetch(+, only(staff(1)), 1, 2))
        report([time])
    elseif request == "kill"
        worker = only(staff(1))
        pid = remotecall_fetch(getpid, worker)
        pending = remotecall(work, worker, typemax(Int))
        sleep(0.2)
        report([timed() do
            ccall(:kill, Cint, (Cint, Cint), pid, 9)
            @assert try fetch(pending); false catch error; error isa ProcessExitedException end
        end])
    end
end

println()
flush(stdout)
foreach(line -> (sample(split(line)...); flush(stdout)), eachline(stdin))
