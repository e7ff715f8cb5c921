package diagnosis

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
)

// This file holds the findings for records that fail with their connection, and so get no error.

const (
	// These are the limits on a request of Event Hubs, and of Kafka by default.
	eventHubsRequestLimit, kafkaRequestLimit = 1_046_528, 100 << 20
	// closedWithin is how long after a batch's lack of a response its connection's end may be told, or before.
	closedWithin = time.Minute
)

// connectionTrouble follows the ways in which a client's connections have ended.
type connectionTrouble struct {
	// rejected follows requests that the broker closed on. AcceptedAt is when one as large got a response after that.
	rejected               spell
	closings, rejectedSize int
	acceptedAt             time.Time

	acks0 spell

	// tooLong follows requests over --max-client-request.
	tooLong               spell
	longest, longestLimit int
}

func (t *connectionTrouble) healthy(at time.Time) {
	t.rejected.healthy(at, true)
	t.acks0.healthy(at, true)
	t.tooLong.healthy(at, true)
}

func (t *connectionTrouble) clone() *connectionTrouble {
	c := *t
	c.rejected, c.acks0, c.tooLong = t.rejected.clone(), t.acks0.clone(), t.tooLong.clone()
	return &c
}

func (e *Engine) withConnections(who observe.Client, at time.Time, change func(*client, *connectionTrouble)) {
	e.withClient(who, at, func(c *client) {
		if c.connections == nil {
			c.connections = new(connectionTrouble)
		}
		change(c, c.connections)
	})
}

// RequestsRejected notes that the broker has closed so many connections on Produce requests of at least so many bytes.
func (e *Engine) RequestsRejected(who observe.Client, times, bytes int, at time.Time) {
	e.withConnections(who, at, func(_ *client, t *connectionTrouble) {
		t.rejected.recur(at, tally{})
		t.closings, t.rejectedSize, t.acceptedAt, e.suspectsRequests = times, bytes, time.Time{}, true
	})
}

// RequestsAccepted notes that no size of request is suspected, as one that was has had a response.
func (e *Engine) RequestsAccepted(now time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.suspectsRequests {
		return
	}
	e.suspectsRequests = false
	for _, c := range e.clients {
		if t := c.connections; t != nil && t.acceptedAt.IsZero() {
			t.acceptedAt = now
		}
	}
}

// Acks0InDoubt notes that a client's connection ended before the broker had confirmed some records with acks=0.
func (e *Engine) Acks0InDoubt(who observe.Client, records int, at time.Time) {
	e.withConnections(who, at, func(c *client, t *connectionTrouble) {
		t.acks0.recur(at, tally{inDoubt: records})
		counted := min(records, c.acks0Failed)
		c.acks0Failed, c.inDoubt = c.acks0Failed-counted, c.inDoubt+records-counted
		e.total.add(at, tally{inDoubt: records - counted}, totalSpans)
	})
}

// RequestTooLong notes that a client's connection was closed for a request over --max-client-request.
func (e *Engine) RequestTooLong(who observe.Client, bytes, limit int, at time.Time) {
	e.withConnections(who, at, func(_ *client, t *connectionTrouble) {
		t.tooLong.recur(at, tally{batches: 1})
		t.longest, t.longestLimit = max(t.longest, bytes), limit
	})
}

// explainsClosing reports whether a finding about the client tells why a trouble's batches got no response.
func (e *Engine) explainsClosing(c *client, t *trouble) bool {
	return t.code == 0 && (t.acks0 && e.settings != nil || c.closedForSize(t) || e.rejectsProduceOf(c))
}

func (c *client) closedForSize(t *trouble) bool {
	return c.connections != nil && len(c.connections.rejected.timeline) > 0 && t.lastAt.Sub(c.connections.rejected.lastAt).Abs() < closedWithin
}

// clientView is a client at the time of a report.
type clientView struct {
	window
	*client
	engine *Engine // a snapshot
	who    identity
	host   string
	flows  []*flow
	// namesakes have its client id.
	namesakes []*client
	// unseenLoss is the latest finding about its oversized batches with acks=0, if there is one.
	unseenLoss Finding
}

// outline returns what every finding about the client as a whole has.
func (v *clientView) outline(s *spell, kind, title string) (Finding, span) {
	f := Finding{Kind: kind, Title: title, Severity: isError, State: Active, FirstSeen: s.timeline[0].first(), LastSeen: s.lastAt, EndedAt: v.endedAt(s, v.namesakes, v.now)}
	if f.about(v.who, v.host); !f.EndedAt.IsZero() {
		f.State = Ended
	}
	sum, _ := s.since(v.since)
	return f, sum
}

// unanswered sums the client's records that got no response.
func (v *clientView) unanswered(counts func(*trouble) bool) *losses {
	lost := new(losses)
	for _, f := range v.flows {
		for _, t := range f.troubles {
			if t.kind == failing && t.code == 0 && counts(t) {
				lost.add(t, v.since)
			}
		}
	}
	return lost
}

func (v *clientView) findings() (found []Finding) {
	t := v.connections
	if t != nil && len(t.rejected.timeline) > 0 {
		found = append(found, v.requestTooLarge(t))
	}
	if t != nil && len(t.acks0.timeline) > 0 {
		found = append(found, v.acks0InDoubt(t))
	}
	if t != nil && len(t.tooLong.timeline) > 0 {
		found = append(found, v.requestTooLong(t))
	}
	if len(v.oldVersions.timeline) > 0 {
		found = append(found, v.rejectedByKafka4())
	}
	return found
}

func (v *clientView) requestTooLarge(t *connectionTrouble) Finding {
	f, _ := v.outline(&t.rejected, "request_too_large", "Requests are likely too large")
	if !t.acceptedAt.IsZero() && (f.State != Ended || t.acceptedAt.Before(f.EndedAt)) {
		f.State, f.EndedAt = Ended, t.acceptedAt
	}
	lost := v.unanswered(v.closedForSize)
	if lost.into(&f); f.State != Ended {
		f.Severity = isError
	}
	f.Evidence = sentences(fmt.Sprintf("The broker closed %s, with no error, on Produce requests of %d bytes or more, the latest from %s.",
		count(t.closings, "connection", "connections"), t.rejectedSize, v.who), lost.String())

	// The broker does not give its limit, so it is guessed.
	limit, basis := t.rejectedSize/2, "That is half of what was rejected; use the broker's socket.request.max.bytes if you know it."
	switch sent := v.engine.largestSent; {
	case t.rejectedSize > kafkaRequestLimit && sent < kafkaRequestLimit:
		limit, basis = kafkaRequestLimit, "That is Kafka's default for socket.request.max.bytes."
	case t.rejectedSize > eventHubsRequestLimit && sent < eventHubsRequestLimit && v.who.broker.MayBeEventHubs():
		limit, basis = eventHubsRequestLimit, "That is the limit of Event Hubs; elsewhere use the broker's socket.request.max.bytes."
	case sent >= t.rejectedSize/16 && sent < t.rejectedSize:
		limit, basis = sent, "The broker has taken that much; use its socket.request.max.bytes if you know it."
	}
	byProxy := setting(inProxy, "batchfit's ", "--max-request-size", strconv.Itoa(limit))
	if settings := v.engine.settings; settings == nil || slices.ContainsFunc(v.flows, func(f *flow) bool {
		t := f.find(failing)
		return t != nil && !t.splitMode
	}) {
		byProxy = byProxy.with(setting(inProxy, "batchfit's ", "--mode", "split"))
	}
	f.Options = offered(byProxy.noting(basis), v.who.smallerRequests(safeCap(limit)).noting(basis))
	higher := strconv.Itoa(max(roundUp(2*t.rejectedSize), kafkaRequestLimit))
	f.Options = append(f.Options, setting(inBroker, "the broker's ", "socket.request.max.bytes", higher).noting("That needs a restart of each broker, and Event Hubs has no such setting."))
	return f.complete("")
}

// smallerRequests holds the client's requests to so many bytes. Each library also needs its batches to fit in one.
func (who identity) smallerRequests(bytes int) Option {
	return who.inEachLibrary(func(who identity) Option {
		const saramasMargin, franzGosLeast = 10 << 10, 1024
		request, batch := producerSetting(who.requestCap, strconv.Itoa(bytes)), producerSetting(who.batchCap, strconv.Itoa(safeCap(bytes)))
		if who.batchCap == "" {
			return step(inApplication, fmt.Sprintf("pass at most %d bytes in %s", bytes, who.sendCalls()))
		}
		switch who.software {
		case kafkaGo: // which sends one batch in a request
			return batch
		case librdkafka: // likewise
			return request
		case sarama:
			if bytes <= 2*saramasMargin {
				return Option{}
			}
			batch = producerSetting(who.batchCap, strconv.Itoa(safeCap(bytes-saramasMargin)))
		case franzGo:
			if bytes < franzGosLeast {
				return Option{}
			}
		default:
			batch.Changes[0].Text += " or less"
		}
		return request.with(batch)
	})
}

func (v *clientView) acks0InDoubt(t *connectionTrouble) Finding {
	f, sum := v.outline(&t.acks0, "unseen_loss", "Records with acks=0 are in doubt")
	f.RecordsInDoubt, f.Errors = sum.inDoubt, map[string]int{observe.NoResponse: sum.inDoubt}
	f.Evidence = fmt.Sprintf("%s had connections end before the broker had confirmed %s with acks=0. Some or all are lost, and the client is never told. "+
		"A broker rejects such a batch by closing, and drops all behind it; a broker that stops looks the same. The count includes any such records of other findings.",
		v.who, count(sum.inDoubt, "record", "records"))
	f.Options = []Option{step(inClient, "set "+v.who.acks+", so that the producer sees its errors, and then fix those").
		noting(`If a batch was rejected, the broker's log has the cause, under "Closing connection due to error during produce request".`)}
	if cause := v.unseenLoss; f.LastSeen.Sub(cause.LastSeen).Abs() < closedWithin && f.State != Ended {
		f.Evidence += " Its oversized batches are the likely cause."
		f.State, f.EndedAt, f.Options = cause.State, cause.EndedAt, cause.Options
	}
	return f.complete("")
}

func (v *clientView) requestTooLong(t *connectionTrouble) Finding {
	f, sum := v.outline(&t.tooLong, "over_max_client_request", "batchfit closes the connection on large requests")
	f.Evidence = fmt.Sprintf("%s sent %s of up to %d bytes, and --max-client-request allows %d. Their records are not stored, nor counted, as such a request is not read.",
		v.who, count(sum.batches, "request", "requests"), t.longest, t.longestLimit)
	f.Options = offered(
		setting(inProxy, "batchfit's ", "--max-client-request", mebibytes(t.longest+t.longest/4)).noting("That needs a restart; raise the container's memory limit with it, if there is one."),
		v.who.smallerRequests(safeCap(t.longestLimit)))
	return f.complete("")
}
