package proxy

// queue is a first-in, first-out list of requests that allocates nothing. A request is in one queue at a time.
type queue struct {
	head, tail *request
	length     int
}

func (q *queue) len() int { return q.length }

func (q *queue) push(r *request) {
	if q.head == nil {
		q.head = r
	} else {
		q.tail.next = r
	}
	q.tail = r
	q.length++
}

func (q *queue) pop() *request {
	r := q.head
	if q.head, r.next = r.next, nil; q.head == nil {
		q.tail = nil
	}
	q.length--
	return r
}

func (q *queue) all() []*request {
	var all []*request
	for r := q.head; r != nil; r = r.next {
		all = append(all, r)
	}
	return all
}
