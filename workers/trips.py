"""The trip saga: three parallel bookings, an approval signal, then the payment."""

import asyncio
from datetime import timedelta

from pydantic import BaseModel

from activities.payment import Payment, authorize_payment, capture_payment
from activities.travel import Booking, SoldOut, book_car, book_flight, book_hotel
from sagas import Rejected, Signal, pivot, saga

approval = Signal[bool]("approval")


class NotApproved(Rejected):
    pass


class Trip(BaseModel):
    traveller: str
    destination: str
    hotel: str
    fallback_hotel: str
    car: str = "compact"


class Itinerary(BaseModel):
    flight: Booking
    hotel: Booking
    car: Booking
    payment: Payment


@saga(task_queue="trips")
async def book_trip(trip: Trip) -> Itinerary:
    # If one booking fails, the saga waits for the other two and then compensates them.
    flight, hotel, car = await asyncio.gather(
        book_flight(trip.traveller, trip.destination),
        find_a_room(trip),
        book_car(trip.traveller, trip.car),
    )

    # Waiting occupies no worker. If the signal times out, `TimeoutError` triggers the rollback.
    if not await approval.wait(timeout=timedelta(days=3)):
        raise NotApproved("the manager declined the trip")

    total = flight.price_cents + hotel.price_cents + car.price_cents
    held = await authorize_payment(trip.traveller, total)
    payment = await pivot(capture_payment(held))
    return Itinerary(flight=flight, hotel=hotel, car=car, payment=payment)


async def find_a_room(trip: Trip) -> Booking:
    try:
        return await book_hotel(trip.traveller, trip.hotel)
    except SoldOut:
        # A step that raises had no effect or is already compensated, so this cannot double-book.
        return await book_hotel(trip.traveller, trip.fallback_hotel)
